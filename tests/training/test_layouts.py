"""The promise: no layout changes what is computed."""

import functools
import itertools
from typing import NamedTuple

import pytest

from tests.ranks import run_ranks
from tests.training.harness import GPT, LLAMA, NO_DROPOUT, assert_agree, layout, train
from tests.training.oracle import tiny_model, train_plainly


class Layout(NamedTuple):
    style: str
    tp: int
    sp: bool
    pp: int
    dp: int
    zero: int
    tied: bool
    recompute: str
    micro: int
    schedule: str
    optimizer: str


LAYOUTS = [
    Layout("llama", 1, False, 1, 2, 0, False, "full", 1, "1f1b", "sgd"),
    Layout("llama", 1, False, 1, 3, 1, True, "none", 2, "zero-bubble", "sgd"),
    Layout("gpt2", 1, False, 2, 1, 3, True, "none", 2, "gpipe", "adam"),
    Layout("gpt2", 1, False, 2, 2, 3, True, "selective", 1, "interleaved", "sgd"),
    Layout("gpt2", 1, False, 2, 2, 1, False, "full", 1, "1f1b", "adam"),
    Layout("gpt2", 1, False, 2, 2, 2, True, "full", 2, "interleaved", "sgd"),
    Layout("llama", 1, False, 2, 2, 2, True, "full", 1, "1f1b", "sgd"),
    Layout("llama", 1, False, 2, 3, 0, False, "full", 2, "interleaved", "adam"),
    Layout("llama", 1, False, 2, 3, 0, False, "selective", 1, "zero-bubble", "sgd"),
    Layout("gpt2", 1, False, 3, 2, 2, False, "none", 2, "zero-bubble", "adam"),
    Layout("llama", 1, False, 3, 2, 1, True, "selective", 2, "gpipe", "sgd"),
    Layout("gpt2", 1, False, 3, 3, 3, False, "full", 2, "gpipe", "adam"),
    Layout("llama", 1, False, 3, 3, 0, True, "none", 2, "1f1b", "adam"),
    Layout("llama", 2, True, 1, 1, 2, False, "selective", 2, "gpipe", "adam"),
    Layout("gpt2", 2, True, 1, 3, 0, True, "none", 1, "zero-bubble", "adam"),
    Layout("gpt2", 2, True, 2, 1, 0, True, "full", 1, "zero-bubble", "sgd"),
    Layout("llama", 2, True, 2, 2, 2, True, "selective", 1, "gpipe", "sgd"),
    Layout("gpt2", 2, False, 2, 2, 3, False, "none", 2, "1f1b", "sgd"),
    Layout("llama", 2, False, 2, 2, 1, True, "selective", 2, "zero-bubble", "adam"),
    Layout("gpt2", 2, False, 3, 1, 1, True, "none", 2, "interleaved", "adam"),
    Layout("llama", 3, True, 1, 2, 3, False, "none", 2, "gpipe", "adam"),
    Layout("gpt2", 3, False, 1, 3, 2, True, "full", 2, "zero-bubble", "adam"),
    Layout("gpt2", 3, True, 2, 2, 1, False, "selective", 2, "interleaved", "adam"),
    Layout("gpt2", 3, False, 2, 2, 0, True, "selective", 1, "gpipe", "adam"),
    Layout("llama", 3, True, 2, 2, 3, True, "full", 2, "zero-bubble", "adam"),
    Layout("llama", 3, True, 3, 1, 1, True, "selective", 1, "1f1b", "sgd"),
]


def seeded_model(style, tied, optimizer):
    """With Megatron's default dropout, which is on."""
    flags = f"{GPT if style == 'gpt2' else LLAMA} --num-layers 7 --optimizer {optimizer}"
    return flags + " --untie-embeddings-and-output-weights" * (not tied)


@functools.cache
def one_process(flags):
    return run_ranks(1, train, flags, 1)[0]


def imported_then_seeded(imported, seeded):
    return train(imported), train(seeded, steps=1)


def test_the_layouts_cover_every_pair_of_settings():
    impossible = [{"tp": 1, "sp": True}, {"pp": 1, "schedule": "interleaved"}]
    for names in itertools.combinations(Layout._fields, 2):
        covered = {tuple(getattr(row, name) for name in names) for row in LAYOUTS}
        for values in itertools.product(*map(set, zip(*covered, strict=True))):
            assert values in covered or dict(zip(names, values, strict=True)) in impossible
    for axis in ("tp", "pp", "dp"):
        assert {getattr(row, axis) for row in LAYOUTS} == {1, 2, 3}
    assert {row.zero for row in LAYOUTS} == {0, 1, 2, 3}


@pytest.mark.parametrize("row", LAYOUTS, ids=lambda row: "-".join(map(str, row)))
def test_a_layout_equals_transformers_and_with_dropout_equals_one_process(row, tmp_path):
    model = tiny_model(row.style, tied=row.tied)
    model.save_pretrained(tmp_path)
    flags = f"{layout(row.tp, row.pp, row.zero, row.sp)} --micro-batch-size {row.micro}"
    flags += f" --pipeline-schedule {row.schedule}"
    flags += f" --recompute-granularity {row.recompute}" * (row.recompute != "none")
    imported = f"--init-from-hf {tmp_path} {NO_DROPOUT} --optimizer {row.optimizer}"
    seeded = seeded_model(row.style, row.tied, row.optimizer)

    ranks = run_ranks(
        row.tp * row.pp * row.dp, imported_then_seeded, f"{flags} {imported}", f"{flags} {seeded}"
    )

    reference = train_plainly(model, row.optimizer)
    for from_transformers, with_dropout in ranks:
        assert_agree(from_transformers, reference)
        assert_agree(with_dropout, one_process(seeded))
