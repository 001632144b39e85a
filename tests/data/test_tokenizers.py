"""Each kind of tokenizer against its library, and the command that trains one."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from megazero.config.data import TokenizerConfig
from megazero.config.tokenizer import TOKENIZER_TYPES, tokenizer_config
from megazero.data.tokenizers import load_tokenizer
from megazero.errors import UsageError
from tests.data.helpers import command, json_lines, read_dataset

TEXT = " def f(x):\n\n        return\tx  # naïve ﬁ 日本語 😀\r\n  2024 \n"


@pytest.fixture
def folder(tmp_path, prose):
    """A byte-level BPE in GPT-2's files and in Hugging Face's, with padding and truncation on."""
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<|endoftext|>", "<stop>"]
    trained.train_from_iterator(prose[:3], 400, show_progress=False, special_tokens=special)
    (tmp_path / "bpe").mkdir()
    trained.save_model(str(tmp_path / "bpe"))
    trained.enable_truncation(4)
    trained.enable_padding(length=500)
    trained.save(str(tmp_path / "bpe/tokenizer.json"))
    return tmp_path / "bpe"


@pytest.fixture
def configs(folder, sentencepiece_model):
    files = {"vocab_file": str(folder / "vocab.json"), "merge_file": str(folder / "merges.txt")}
    return {
        "gpt2-bpe": tokenizer_config("GPT2BPETokenizer", **files),
        "huggingface": tokenizer_config("HuggingFaceTokenizer", model=str(folder)),
        "sentencepiece": tokenizer_config("Llama2Tokenizer", model=str(sentencepiece_model)),
    }


@pytest.mark.parametrize("kind", ["gpt2-bpe", "huggingface", "sentencepiece"])
def test_ids_are_the_librarys_and_survive_a_save(configs, folder, tmp_path, kind):
    if kind == "sentencepiece":
        library = sentencepiece.SentencePieceProcessor(configs[kind].model)
        expected = (library.encode(TEXT), 600, 2)
    else:
        library = tokenizers.ByteLevelBPETokenizer(f"{folder}/vocab.json", f"{folder}/merges.txt")
        expected = (library.encode(TEXT).ids, 400, 1)
    original = load_tokenizer(configs[kind])
    saved = original.save(tmp_path / "saved")
    shutil.rmtree(folder)
    for tokenizer in (original, load_tokenizer(saved, (tmp_path / "saved").rename(tmp_path / "b"))):
        assert (tokenizer.encode(TEXT), tokenizer.vocab_size, tokenizer.eod) == expected
        assert tokenizer.decode(expected[0]) == TEXT


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", {"eos_token": "<stop>"}),
        ("special_tokens_map.json", {"eos_token": {"content": "<stop>"}}),
        ("config.json", {"eos_token_id": 2}),
    ],
)
def test_the_end_token_comes_from_the_files_beside(configs, folder, tmp_path, name, content):
    (folder / name).write_text(json.dumps(content))
    tokenizer = load_tokenizer(configs["huggingface"])
    assert tokenizer.eod == 2
    assert load_tokenizer(tokenizer.save(tmp_path / "saved"), tmp_path / "saved").eod == 2


def test_gpt2_files_saved_on_windows_are_read(configs, folder):
    expected = load_tokenizer(configs["gpt2-bpe"]).encode(TEXT)
    for path in (folder / "vocab.json", folder / "merges.txt"):
        path.write_text(path.read_text("utf-8") + "\n\n", "utf-8-sig", newline="\r\n")
    assert load_tokenizer(configs["gpt2-bpe"]).encode(TEXT) == expected


def test_the_null_tokenizer_reads_ids(tmp_path):
    saved = load_tokenizer(tokenizer_config("NullTokenizer", vocab_size=50)).save(tmp_path)
    tokenizer = load_tokenizer(saved)
    assert (tokenizer.vocab_size, tokenizer.eod) == (50, 49)
    assert tokenizer.decode(tokenizer.encode("3  0\n49")) == "3 0 49"


@pytest.mark.parametrize("name", [*TOKENIZER_TYPES, "TikTokenizer"])
def test_a_type_without_its_flags_is_refused(name):
    with pytest.raises(UsageError, match=f"--tokenizer-type {name} (needs .*--|is not supported)"):
        tokenizer_config(name)


@pytest.mark.parametrize("content", [None, b"", b"\xff not a tokenizer", b"[1]"])
@pytest.mark.parametrize("kind", ["gpt2-bpe", "huggingface", "sentencepiece"])
def test_a_missing_or_wrong_file_is_named(tmp_path, kind, content):
    path = tmp_path / "wrong"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UsageError, match=str(path)):
        load_tokenizer(TokenizerConfig(kind, str(path), str(path), str(path)))


def word_tokenizer(path, words, template=None):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if template:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            template, special_tokens=list(words.items())
        )
    backend.save(str(path / "tokenizer.json"))
    (path / "in.jsonl").write_text(json_lines(["a a", "", " "]))
    flags = ("--input", path / "in.jsonl", "--output-prefix", path / "out", "--append-eod")
    return command("preprocess", *flags, "--tokenizer-model", path)


@pytest.mark.parametrize(
    ("template", "expected"),
    [("<s> $A", [1, 0, 0, 2]), ("$A </s>", [0, 0, 2]), ("</s> $A", [2, 0, 0, 2])],
)
def test_documents_get_the_tokenizers_own_start_and_one_end(tmp_path, template, expected):
    assert word_tokenizer(tmp_path, {"a": 0, "<s>": 1, "</s>": 2}, template) == 0
    assert read_dataset(tmp_path / "out_text_document")[0] == expected


def test_appending_an_end_token_that_is_not_defined_is_refused(tmp_path, capsys):
    assert word_tokenizer(tmp_path, {"a": 0}) == 2
    assert "--append-eod needs an end token" in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))


def train(folder, texts, *flags):
    (folder / "corpus.jsonl").write_text(json_lines(texts), "utf-8")
    paths = ("--input", folder / "corpus.jsonl", "--output", folder / "new/t.model")
    return command("train-tokenizer", *paths, *flags)


def test_training_is_repeatable_and_each_flag_matters(tmp_path, prose, sentencepiece_model):
    models = []
    for flags in [(), ("--max-lines", 500), ("--max-lines", 500), ("--model-type", "unigram")]:
        assert train(tmp_path, prose, "--vocab-size", 600, *flags) == 0
        models.append((tmp_path / "new/t.model").read_bytes())
        tokenizer = load_tokenizer(TokenizerConfig("sentencepiece", f"{tmp_path}/new/t.model"))
        assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
        assert len(tokenizer.encode(prose[0])) < 0.6 * len(prose[0])
    assert models[0] == Path(sentencepiece_model).read_bytes()
    assert models[1] == models[2]
    assert len(set(models)) == 3


@pytest.mark.parametrize(
    ("texts", "size", "message"),
    [
        ([TEXT], 100, "must be above 260"),
        ([TEXT], 262, "too small for this alphabet; use"),
        ([TEXT], 5000, "too large for this text; use"),
        (["", "\n"], 300, "has no text"),
        ([TEXT, 5], 300, "line 2: 'text' must be a string"),
    ],
)
def test_training_that_cannot_work_says_why(tmp_path, capsys, texts, size, message):
    assert train(tmp_path, texts, "--vocab-size", size) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("new/*"))
