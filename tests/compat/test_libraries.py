"""Scripts that know only DeepSpeed, on two ranks, beside one plain process on the same batches."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file

from megazero import cli
from tests.compat.jobs import SCRIPTS, script_runner
from tests.compat.scripts.tiny import WORDS, tokenised
from tests.engine.support import OFFLOAD_OPTIMIZER, OFFLOAD_PARAM, assert_close
from tests.engine.test_transformers import bart, llama

OFFLOAD = OFFLOAD_OPTIMIZER | OFFLOAD_PARAM
AUTO = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
    **{precision: {"enabled": "auto"} for precision in ("fp16", "bf16")},
}
AUTO_OPTIMIZER = {
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
    }
}
TRAINING = (
    "--do_train --max_steps 4 --per_device_train_batch_size 2 --per_device_eval_batch_size 2 "
    "--learning_rate 1e-2 --adam_epsilon 1e-3 --max_grad_norm 0.5 --logging_steps 1 --save_steps 2 "
    "--eval_strategy steps --eval_steps 2 --report_to none --disable_tqdm true --bf16 false"
)
DECAY, RECOMPUTE = "--weight_decay 0.1", "--gradient_checkpointing true"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("libraries")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    models = {"llama": llama(), "tied": llama(tied=True), "bart": bart()}
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 11, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, **heads, num_local_experts=4)
    for name, model in (*models.items(), ("mixtral", transformers.MixtralForCausalLM(config))):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    with script_runner(folder) as run:
        yield run


def config_file(output, stage, zero=None, keys=AUTO):
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size")
    zero = {
        "stage": stage,
        **dict.fromkeys((*sizes, "stage3_param_persistence_threshold"), "auto"),
        "stage3_gather_16bit_weights_on_model_save": True,
        **(zero or {}),
    }
    output.mkdir(exist_ok=True)
    (output / "ds.json").write_text(json.dumps({**keys, "zero_optimization": zero}))
    return output / "ds.json"


def results(output, rank=0):
    return json.loads((output / f"rank{rank}.json").read_text())


def assert_like(output, plain, weights="model.safetensors", keys=("loss",)):
    got, want = results(output), results(plain)
    assert got["engine"] == "megazero.engine.engine" != want["engine"]
    for key in keys:
        assert got[key] == pytest.approx(want[key], rel=1e-5) != {}, key
    if weights:
        assert_close(load_file(output / weights), load_file(plain / weights))


@pytest.fixture(scope="module")
def train(run, folder):
    """A step has four micro-batches, however many ranks share them."""

    def train(ranks, kind, model, output, flags="", config=None):
        flags = f"{TRAINING} --gradient_accumulation_steps {4 // (ranks or 1)} {flags}".split()
        flags += ["--output_dir", output, *(["--deepspeed", config] if config else [])]
        return run(ranks, "trainers.py", kind, folder / model, *flags)

    return train


@pytest.fixture(scope="module")
def plain(train, tmp_path_factory):
    @functools.cache
    def plain(kind, model, flags=""):
        train(0, kind, model, output := tmp_path_factory.mktemp("plain"), flags)
        return output

    return plain


def assert_trained_like(output, plain, weights="model.safetensors"):
    assert_like(output, plain, weights, ("loss", "grad_norm", "eval_loss"))


def test_no_script_mentions_megazero():
    texts = [path.read_text() for path in SCRIPTS.glob("*.py")]
    assert len(texts) > 3 and not any("megazero" in text for text in texts)


@pytest.mark.parametrize(
    ("model", "stage", "zero", "flags", "resumed"),
    [
        ("llama", 1, OFFLOAD_OPTIMIZER, "", (2, 1)),
        ("tied", 2, None, RECOMPUTE, (2, 2)),
        ("tied", 3, None, "", (2, 3)),
        ("llama", 3, OFFLOAD, RECOMPUTE, (1, 3)),
        ("llama", 3, None, "", (4, 2)),
    ],
)
def test_trainer_trains_evaluates_saves_and_resumes(
    model, stage, zero, flags, resumed, train, plain, tmp_path
):
    first, second, flags = tmp_path / "first", tmp_path / "second", f"{DECAY} {flags}"
    train(2, "causal", model, first, flags, config_file(first, stage, zero))
    assert_trained_like(first, plain("causal", model, DECAY))
    ranks, stage = resumed
    flags += f" --resume_from_checkpoint {first}/checkpoint-2"
    train(ranks, "causal", model, second, flags, config_file(second, stage, zero))
    assert_trained_like(second, plain("causal", model, DECAY))


def test_weights_that_trainer_does_not_gather_are_exported(train, plain, tmp_path):
    zero = {"stage3_gather_16bit_weights_on_model_save": False}
    config = config_file(tmp_path, 3, zero, AUTO | AUTO_OPTIMIZER)
    assert "`megazero export --load" in train(2, "causal", "llama", tmp_path, config=config)
    assert cli.main(["export", "--load", str(tmp_path), "--to", str(tmp_path / "out")]) == 0
    assert_trained_like(tmp_path, plain("causal", "llama"), weights=None)
    got, want = (x / "model.safetensors" for x in (tmp_path / "out", plain("causal", "llama")))
    assert_close(load_file(got), load_file(want))


def test_trainer_only_evaluates_with_a_configuration_for_training(train, plain, tmp_path):
    params = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    keys = AUTO | AUTO_OPTIMIZER | {"scheduler": {"type": "WarmupDecayLR", "params": params}}
    flags = "--do_train false"
    train(2, "causal", "llama", tmp_path, flags, config_file(tmp_path, 3, keys=keys))
    assert_like(tmp_path, plain("causal", "llama", flags), None, ["eval_loss"])


@pytest.mark.parametrize(
    ("kind", "stage", "weights"),
    [
        *((kind, stage, "model.safetensors") for kind in ("sft", "dpo") for stage in (2, 3)),
        *(("lora", stage, "adapter_model.safetensors") for stage in (2, 3)),
    ],
)
def test_trl_and_peft_train_evaluate_save_and_resume(kind, stage, weights, train, plain, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    train(2, kind, "llama", first, RECOMPUTE, config_file(first, stage))
    assert_trained_like(first, plain(kind, "llama"), weights)
    flags = f"--resume_from_checkpoint {first}/checkpoint-2"
    train(2, kind, "llama", second, flags, config_file(second, 5 - stage))
    assert_trained_like(second, plain(kind, "llama"), weights)


@pytest.mark.parametrize(
    ("kind", "model", "flags", "weights"),
    [
        ("lora", "mixtral", "", "adapter_model.safetensors"),
        ("dpo", "llama", "--precompute_ref_log_probs true", "model.safetensors"),
    ],
)
def test_libraries_may_reach_past_the_engine(kind, model, flags, weights, train, plain, tmp_path):
    train(2, kind, model, tmp_path, flags, config_file(tmp_path, 3))
    assert_trained_like(tmp_path, plain(kind, model, flags), weights)


@pytest.mark.parametrize("stage", [2, 3])
def test_bart_takes_other_paths_on_each_rank(stage, train, plain, tmp_path):
    train(2, "bart", "bart", tmp_path, config=config_file(tmp_path, stage))
    assert results(tmp_path, 0)["paths"] != results(tmp_path, 1)["paths"]
    assert_trained_like(tmp_path, plain("bart", "bart"))


def test_an_accelerate_loop_trains_generates_saves_and_resumes(run, folder, tmp_path):
    model, plain = folder / "llama", tmp_path / "plain"
    run(0, "loop.py", model, plain, "--accumulation", 4)
    for stage, zero in ((1, None), (3, OFFLOAD)):
        output = tmp_path / str(stage)
        flags = ["--accumulation", 2, "--deepspeed", config_file(output, stage, zero)]
        run(2, "loop.py", model, output, *flags)
        assert_like(output, plain)
        assert_like(output, plain, "state/model.safetensors")
        assert results(output)["text"] == results(plain)["text"]
    run(2, "loop.py", model, tmp_path / "resumed", *flags, "--resume", tmp_path / "1" / "epoch0")
    assert_like(tmp_path / "resumed", plain, keys=())
    assert list(results(tmp_path / "resumed")["loss"]) == ["1"]


def _chat_in_plain_pytorch(source):
    import transformers

    def build():
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        torch.manual_seed(0)
        model.resize_token_embeddings(16)
        return model.train()

    model, average, losses = build(), build(), {}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, (0.9, 0.95), 1e-3, 0.1)
    scheduler = transformers.get_scheduler("linear", optimizer, 0, 8)
    rows = tokenised(transformers.AutoTokenizer.from_pretrained(source), 16, 0)
    for step in range(4):
        halves = (transformers.default_data_collator(rows[4 * step + at :][:2]) for at in (0, 2))
        (loss := sum(model(**batch).loss for batch in halves) / 2).backward()
        losses[str(step)] = loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for act in (optimizer.step, scheduler.step, optimizer.zero_grad):
            act()
        for new, old in zip(model.parameters(), average.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5)
    return losses, dict(model.named_parameters()), average.state_dict()


@pytest.mark.parametrize(("model", "zero"), [("llama", OFFLOAD), ("tied", {})])
def test_a_script_resizes_at_stage_3_and_saves_by_gathering(model, zero, run, folder, tmp_path):
    zero = zero | {"reduce_bucket_size": 500, "stage3_param_persistence_threshold": 20}
    config = config_file(tmp_path, 3, zero, {"train_batch_size": 4})
    run(2, "chat.py", folder / model, tmp_path, "--deepspeed", "--deepspeed_config", config)
    losses, weights, average = _chat_in_plain_pytorch(folder / model)
    assert results(tmp_path)["loss"] == pytest.approx(losses, rel=1e-5)
    assert_close(torch.load(tmp_path / "pytorch_model.bin"), weights)
    assert_close(torch.load(tmp_path / "average.bin"), average)
