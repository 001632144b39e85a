"""Each family computes what transformers does, and comes back out as the same model."""

import json
from dataclasses import replace

import pytest
import tokenizers
import torch
import transformers

from megazero.models.generation import Generator
from megazero.models.registry import FAMILIES as REGISTRY
from megazero.models.registry import hf_from_model, model_from_hf
from tests.config.runs import config
from tests.models.commands import STEP, run
from tests.ranks import run_ranks
from tests.training.harness import (
    GPT,
    LLAMA,
    VOCABULARY,
    assert_agree,
    global_batch,
    layout,
    train_each,
)
from tests.training.oracle import FAMILIES, in_our_names, masked_loss, tiny_model, train_plainly

STYLES = ["gpt2", "llama", *FAMILIES]
TEMPLATE = "{% for message in messages %}{{ message.content }} 3 {% endfor %}"


def tiny(style):
    return tiny_model(style, tied=style not in ("mistral", "qwen2"), layers=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder for each style, with a tokenizer, several end tokens and a chat template."""
    folder = tmp_path_factory.mktemp("families")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="1", eos_token="2", pad_token="7", chat_template=TEMPLATE
    )
    for style in STYLES:
        model = tiny(style)
        model.config.update({"bos_token_id": 1, "eos_token_id": [2, 3]})
        model.generation_config.update(eos_token_id=[2, 3], do_sample=True, temperature=0.6)
        model.save_pretrained(folder / style)
        tokenizer.save_pretrained(folder / style)
    return folder


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (8, f"{layout(2, 2, 3, sp=True)} --micro-batch-size 3"),
        (3, f"{layout(tp=3)} --micro-batch-size 6 --recompute-granularity selective"),
    ],
    ids=["3d", "tp3"],
)
def test_gradients_are_transformers(folder, ranks, flags):
    """With the dropout of each model's own config, which is none."""
    runs = (f"--init-from-hf {folder / style} {flags}" for style in FAMILIES)
    results = run_ranks(ranks, train_each, *runs, timeout=250)[0]
    for style, steps in zip(FAMILIES, results, strict=True):
        assert_agree(steps, train_plainly(tiny(style)))


def test_tritons_kernels_give_gemmas_gradients(tmp_path):
    model = tiny_model("gemma2", layers=2, kv_heads=2)
    model.save_pretrained(tmp_path)
    flags = f"--init-from-hf {tmp_path} --kernel-backend triton --micro-batch-size 2"
    ((steps,),) = run_ranks(1, train_each, f"{flags} --global-batch-size 2")

    def loss_of(step):

        return masked_loss(model, *global_batch(step, 2))

    assert_agree(steps, train_plainly(model, loss_of=loss_of), tolerance=1e-4)


def loaded(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")


def comparable(settings):
    return {k: v for k, v in settings.to_dict().items() if k not in ("_name_or_path", "dtype")}


@pytest.mark.parametrize("style", STYLES)
def test_an_export_has_the_same_logits_config_and_tokenizer(folder, style, tmp_path):
    source, flags = folder / style, f"{STEP} --mock-data --lr 0 --save run"
    tokenizer = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {source}"
    tokenizer = "" if style == "qwen3" else tokenizer  # Mock data then has none.
    run(
        tmp_path,
        f"pretrain --init-from-hf {source} {tokenizer} {flags}",
        "export --load run --to out",
    )
    before, after = loaded(source), loaded(tmp_path / "out")
    tokens, _ = global_batch(0)
    assert torch.equal(after(tokens).logits, before(tokens).logits)
    assert comparable(after.config) == comparable(before.config)
    assert after.generation_config.to_dict() == before.generation_config.to_dict()
    assert after.generation_config.eos_token_id == [2, 3]
    old, new = map(transformers.PreTrainedTokenizerFast.from_pretrained, (source, tmp_path / "out"))
    assert (new.special_tokens_map, new.chat_template) == (old.special_tokens_map, TEMPLATE)
    assert new("5 60 9").input_ids == old("5 60 9").input_ids


@pytest.mark.parametrize("style", FAMILIES)
def test_generation_past_the_window_gives_transformers_logits(style):
    theirs, tokens = tiny(style), global_batch(0)[0][:1]
    ours = Generator(model_from_hf(theirs.config.to_dict()), torch.float32, torch.device("cpu"))
    for name, values in in_our_names(theirs, lambda parameter: parameter.detach()).items():
        ours.sharded_params[name].bind(values)
    ids = tokens[0].tolist()
    ours.start(len(ids))
    logits = [ours.feed(ids[:7]), *(ours.feed([token]) for token in ids[7:])]
    torch.testing.assert_close(torch.stack(logits), theirs(tokens).logits[0, 6:])


@pytest.mark.parametrize("kind", REGISTRY)
def test_absent_keys_have_transformers_defaults(kind):
    spelled_out = transformers.AutoConfig.for_model(kind).to_dict()
    assert model_from_hf({"model_type": kind}) == model_from_hf(spelled_out)


@pytest.mark.parametrize("style", STYLES)
def test_a_config_written_afresh_gives_transformers_the_same_model(style):
    theirs = tiny(style)
    written = hf_from_model(model_from_hf(theirs.config.to_dict()))
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(written)))
    again = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    again.load_state_dict(theirs.state_dict())
    tokens, _ = global_batch(0)
    torch.testing.assert_close(again.eval()(tokens).logits, theirs(tokens).logits)


YARN = "--position-embedding-type yarn --rotary-scaling-factor 4 --mscale 1.5"


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        (f"{LLAMA} --qk-layernorm --apply-layernorm-1p {YARN}", "qwen3"),
        (f"{LLAMA} --add-qkv-bias --window-size 3,0 --window-attn-skip-freq 2", "qwen2"),
        (f"{LLAMA} --window-size 3,0 --window-attn-skip-freq [0]+[1]*2", "mistral"),
        (f"{LLAMA} --swiglu=false --quick-geglu --rotary-seq-len-interpolation-factor 3", "llama"),
        (f"{GPT} --squared-relu", "gpt2"),
    ],
    ids=lambda value: value.split()[-1],
)
def test_megatrons_flags_train_what_the_export_computes(flags, kind, tmp_path):
    flags += f" {STEP} --mock-data --lr 0.05 --hidden-dropout 0 --attention-dropout 0"
    output = run(tmp_path, f"pretrain {flags} --save run", "export --load run --to out")
    assert "will refuse" not in output
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == kind
    imported = f"--init-from-hf {tmp_path / 'out'} --micro-batch-size 6"
    ((steps,),) = run_ranks(1, train_each, imported)
    assert_agree(steps, train_plainly(loaded(tmp_path / "out")))
    described = replace(config(flags).model, zero_centered_gain=False)
    assert config(f"{imported} {STEP}").model == described
