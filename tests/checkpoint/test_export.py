"""Export and generation, against transformers."""

import inspect
import io
import json
import shlex
import textwrap

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from megazero import cli
from megazero.checkpoint import export
from megazero.config.data import TokenizerConfig
from megazero.data.tokenizers import load_tokenizer
from megazero.models.generation import Generator, sample
from megazero.training.run_metadata import stored_model
from tests.checkpoint import runs

SIZES = {"vocab_size": 101, "bos_token_id": 100, "eos_token_id": 100}
ORIGINALS = {
    "gpt2": lambda: transformers.GPT2Config(
        n_layer=2, n_embd=16, n_head=4, n_positions=24, **SIZES
    ),
    "llama": lambda: transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=16,
        intermediate_size=22,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=24,
        attention_bias=True,
        mlp_bias=True,
        **SIZES,
    ),
}
LAYOUTS = {"gpt2": "--tp 2 --dp 2 --zero-stage 3", "llama": "--tp 2 --pp 2 --bf16"}
TOKENS = torch.arange(3, 100, 7)[None]
CORPUS = inspect.getsource(textwrap).splitlines()
TEXTS = [*CORPUS[::9], "  two  spaces\n\tand a tab \n", "naïve ﬁsh, 東京 🙂", "a<sep>b <sep> c", ""]


def command(line):
    return cli.main(shlex.split(line))


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def generator(folder):
    checkpoint = runs.latest(folder)
    model = Generator(stored_model(checkpoint), torch.float32, torch.device("cpu"))
    for name, sharded in model.sharded_params.items():
        sharded.bind(checkpoint.read(name))
    return model


def assert_same_logits(folder, theirs):
    """Ours come from a prompt of five tokens, and then through the cache."""
    ours, ids = generator(folder), TOKENS[0].tolist()
    ours.start(len(ids))
    logits = [ours.feed(ids[:5]), *(ours.feed([token]) for token in ids[5:])]
    torch.testing.assert_close(torch.stack(logits), theirs(TOKENS).logits[0, 4:])


@pytest.fixture(scope="module", params=ORIGINALS)
def imported(request, tmp_path_factory):
    """A Hugging Face model with no zero bias, and its checkpoint after a step of size zero."""
    root = tmp_path_factory.mktemp(request.param)
    torch.manual_seed(0)
    original = transformers.AutoModelForCausalLM.from_config(ORIGINALS[request.param]()).eval()
    for parameter in original.parameters():
        parameter.data.normal_(std=0.4)
    original.save_pretrained(root / "original")
    runs.train(
        f"--init-from-hf {root}/original {LAYOUTS[request.param]} --mock-data --seq-length 24 "
        f"--micro-batch-size 1 --train-iters 1 --lr 0 --eval-iters 0 --save {root}/run"
    )
    return root, original


def test_import_then_export_gives_the_same_tensors_and_logits(imported, tmp_path, monkeypatch):
    root, original = imported
    monkeypatch.setattr(export, "PIECE_BYTES", 200)
    assert command(f"export --load {root}/run --to {tmp_path}") == 0
    before, after = (load_file(at / "model.safetensors") for at in (root / "original", tmp_path))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert torch.equal(loaded(tmp_path)(TOKENS).logits, original(TOKENS).logits)


def test_a_large_model_goes_into_several_files(imported, tmp_path, monkeypatch):
    root, original = imported
    monkeypatch.setattr(export, "FILE_BYTES", 3000)
    assert command(f"export --load {root}/run/iter_0000001 --to {tmp_path} --dtype bfloat16") == 0
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    rounded = {name: tensor.bfloat16() for name, tensor in original.state_dict().items()}
    torch.testing.assert_close(dict(loaded(tmp_path).state_dict()), rounded, rtol=0, atol=0)


def test_the_cache_gives_the_logits_of_a_whole_pass(imported):
    root, original = imported
    assert_same_logits(root / "run", original)


def test_greedy_generation_is_that_of_transformers(imported, capsys):
    root, original = imported
    expected = original.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=21, do_sample=False)
    for flags in ("--temperature 0", "--top-k 1", "--temperature 1e-30"):
        assert (
            command(f"generate --load {root}/run --prompt '5 6 7' --max-new-tokens 21 {flags}") == 0
        )
        ids = list(map(int, capsys.readouterr().out.split()))
        assert ids == [token for token in expected[0].tolist() if token != 100]


def test_samples_follow_the_models_distribution_and_the_seed(imported):
    root, original = imported
    model = generator(root / "run")

    def draw(seed, count=1):
        random = torch.Generator().manual_seed(seed)
        return list(
            sample(model, [5, 6], count, vocab_size=101, temperature=0.5, top_k=3, random=random)
        )

    best, ids = original(torch.tensor([[5, 6]])).logits[0, -1].detach().topk(3)
    drawn = torch.tensor([draw(seed)[0] for seed in range(300)])
    shares = (drawn[:, None] == ids).float().mean(0)
    assert shares.sum() == pytest.approx(1)
    torch.testing.assert_close(shares, (best / 0.5).softmax(0), atol=0.09, rtol=0)  # 3 sigma.
    assert draw(1, 60) == draw(1, 60) != draw(2, 60)  # Well past the window of 24.


def test_a_gain_around_zero_is_exported_with_its_one(tmp_path):
    runs.train(f"{runs.GPT2} --apply-layernorm-1p --exit-interval 2 --save {tmp_path}/run")
    assert command(f"export --load {tmp_path}/run --to {tmp_path}/out") == 0
    assert_same_logits(tmp_path / "run", loaded(tmp_path / "out"))


def train_sentencepiece(folder, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=500,
        byte_fallback=True,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    (folder / "own.model").write_bytes(model.getvalue())
    config = TokenizerConfig("sentencepiece", model=f"{folder}/own.model")
    return config, f"--tokenizer-type SentencePieceTokenizer --tokenizer-model {config.model}"


def train_bpe(folder, *, as_json):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(CORPUS, 400, special_tokens=["<|endoftext|>"], show_progress=False)
    if as_json:
        backend.save(path := f"{folder}/tokenizer.json")
        flags = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {path}"
        return TokenizerConfig("huggingface", model=path), flags
    vocab, merges = backend.save_model(str(folder))
    config = TokenizerConfig("gpt2-bpe", vocab_file=vocab, merge_file=merges)
    return config, f"--vocab-file {vocab} --merge-file {merges}"


LOSSLESS = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
TOKENIZERS = {
    "unigram": lambda folder: train_sentencepiece(folder, user_defined_symbols=["<sep>"]),
    "llama": lambda folder: train_sentencepiece(folder, model_type="bpe", **LOSSLESS),
    "no-prefix": lambda folder: train_sentencepiece(
        folder,
        model_type="bpe",
        add_dummy_prefix=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["\n", "<sep>"],
        **LOSSLESS,
    ),
    "gpt2": lambda folder: train_bpe(folder, as_json=False),
    "json": lambda folder: train_bpe(folder, as_json=True),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_transformers_tokenizes_as_training_did(kind, tmp_path, capsys):
    (source := tmp_path / "source").mkdir()
    config, flags = TOKENIZERS[kind](source)
    ours = load_tokenizer(config)
    model = runs.GPT2 if kind in ("unigram", "gpt2") else runs.LLAMA
    runs.train(f"{model} {flags} --vocab-size 512 --exit-interval 1 --save {tmp_path}/run")
    source.rename(tmp_path / "moved")
    assert command(f"export --load {tmp_path}/run --to {tmp_path}/out") == 0
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for text in TEXTS:
        assert theirs(text)["input_ids"] == ours.encode(text), text
        assert theirs.decode(ours.encode(text)) == ours.decode(ours.encode(text)), text
    assert theirs.eos_token_id == ours.eod
    assert json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"] == ours.eod
    capsys.readouterr()
    assert command(f"generate --load {tmp_path}/run --prompt 'def wrap' --max-new-tokens 30") == 0
    assert capsys.readouterr().out.startswith("def wrap")


def test_refusals_are_short_and_touch_nothing(tmp_path, capsys):
    runs.train(f"{runs.LLAMA} --rotary-interleaved --exit-interval 1 --save {tmp_path}/run")
    before = sorted(tmp_path.rglob("*"))
    for line, message in {
        f"export --load {tmp_path}/run --to {tmp_path}/out": "differs in --rotary-interleaved",
        f"export --load {tmp_path}/run --to {tmp_path}/run": "is not an empty folder",
        f"export --load {tmp_path}/none --to {tmp_path}/out": "holds no checkpoint",
        f"generate --load {tmp_path}/run --temperature -1": "--temperature",
        f"generate --load {tmp_path}/run --prompt words": "reads token ids",
    }.items():
        assert command(line) == 2
        assert message in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before
