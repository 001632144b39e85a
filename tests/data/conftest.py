import pydoc_data.topics

import pytest

from tests.data.helpers import command, json_lines


@pytest.fixture(scope="session")
def prose():
    return list(pydoc_data.topics.topics.values())[:20]


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory, prose):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "corpus.jsonl").write_text(json_lines(prose), "utf-8")
    flags = ("--input", folder / "corpus.jsonl", "--output", folder / "tokenizer.model")
    assert command("train-tokenizer", *flags, "--vocab-size", 600) == 0
    return folder / "tokenizer.model"
