"""The flags of Megatron's example scripts train."""

import pydoc_data.topics

import pytest

from tests.config.command_lines import EXAMPLES
from tests.data.helpers import command, json_lines
from tests.metrics.runs import COUNTING, lines_with, metrics, run


def real_text(folder):
    """Python's own manual, through a tokenizer that is trained on it. Returns the data flags."""
    corpus, model = folder / "corpus.jsonl", folder / "tokenizer.model"
    topics = list(pydoc_data.topics.topics.values())[:20]
    corpus.write_text(json_lines(part for text in topics for part in text.split("\n\n")), "utf-8")
    assert (
        command("train-tokenizer", "--input", corpus, "--output", model, "--vocab-size", 400) == 0
    )
    tokenizer = ("--tokenizer-type", "GPTSentencePieceTokenizer", "--tokenizer-model", str(model))
    flags = (
        "--input",
        corpus,
        "--output-prefix",
        folder / "manual",
        "--append-eod",
        "--workers",
        1,
    )
    assert command("preprocess", *flags, *tokenizer) == 0
    return (*tokenizer, "--data-path", str(folder / "manual_text_document"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_trains_evaluates_and_saves(tmp_path, name):
    example = EXAMPLES[name]
    data = real_text(tmp_path) if "llama" in name else COUNTING.split()
    argv = [*example.argv(tmp_path, data), "--metrics-file", "metrics.jsonl"]
    output, lines = run(tmp_path, argv, example.ranks), metrics(tmp_path)

    assert [line["iteration"] for line in lines] == list(range(1, example.iterations + 1))
    assert len(lines_with("] iteration", output)) == example.iterations
    losses = [line["loss"] for line in lines if not line["skipped"]]
    assert max(losses[-2:]) < min(losses[:2])
    assert any("validation_loss" in line for line in lines)
    pointer = tmp_path / "checkpoints" / "latest_checkpointed_iteration.txt"
    assert int(pointer.read_text()) == example.iterations
