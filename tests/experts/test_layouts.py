"""Expert parallelism changes nothing that is computed, beside any other setting."""

import functools
import itertools
from typing import NamedTuple

import pytest
import torch

from tests.experts.support import EVERYTHING, alone, assert_same_run, train, train_each
from tests.models.commands import lines_of, run
from tests.ranks import run_ranks
from tests.training.harness import (
    NO_DROPOUT,
    RUN,
    assert_agree,
    assert_identical,
    gradient_error,
    layout,
)
from tests.training.oracle import tiny_model, train_plainly


class Layout(NamedTuple):
    ep: int
    style: str
    tp: int
    split: bool
    sp: bool
    cp: int
    pp: int
    dp: int
    zero: int
    tied: bool
    recompute: str
    micro: int
    schedule: str
    optimizer: str


MIXTRAL, QWEN, DEEPSEEK = "mixtral", "qwen3_moe", "deepseek_v3"
LAYOUTS = [
    Layout(1, MIXTRAL, 1, True, False, 1, 2, 1, 2, True, "full", 1, "interleaved", "adam"),
    Layout(1, MIXTRAL, 1, True, False, 2, 1, 1, 1, False, "selective", 2, "gpipe", "adam"),
    Layout(1, QWEN, 1, True, False, 1, 1, 1, 0, True, "none", 1, "zero-bubble", "sgd"),
    Layout(1, DEEPSEEK, 2, False, True, 1, 1, 1, 3, True, "none", 2, "1f1b", "adam"),
    Layout(2, MIXTRAL, 2, True, False, 1, 1, 2, 0, True, "none", 1, "zero-bubble", "sgd"),
    Layout(2, QWEN, 2, False, True, 2, 1, 1, 1, True, "full", 2, "1f1b", "sgd"),
    Layout(2, QWEN, 1, True, False, 2, 1, 2, 3, True, "selective", 1, "gpipe", "sgd"),
    Layout(2, DEEPSEEK, 2, True, True, 1, 2, 2, 2, False, "full", 1, "interleaved", "adam"),
    Layout(3, MIXTRAL, 2, False, True, 1, 1, 3, 3, True, "none", 2, "1f1b", "sgd"),
    Layout(3, QWEN, 1, True, False, 1, 2, 3, 2, False, "full", 1, "interleaved", "adam"),
    Layout(3, DEEPSEEK, 2, False, False, 1, 1, 3, 0, True, "selective", 1, "zero-bubble", "sgd"),
    Layout(3, DEEPSEEK, 1, True, False, 2, 1, 3, 1, True, "none", 1, "gpipe", "adam"),
]


@pytest.mark.parametrize("own", ["ep", "style"])
def test_each_size_and_each_family_meets_every_value_of_every_other_setting(own):
    for other in set(Layout._fields) - {own, "dp"}:  # The expert size divides the data size.
        covered = {(getattr(row, own), getattr(row, other)) for row in LAYOUTS}
        assert covered == set(itertools.product(*map(set, zip(*covered, strict=True)))), other


@pytest.mark.parametrize("row", LAYOUTS, ids=lambda row: "-".join(map(str, row)))
def test_it_equals_transformers_and_with_losses_bias_and_dropout_one_process(row, tmp_path):
    model = tiny_model(row.style, tied=row.tied, layers=4)
    model.save_pretrained(tmp_path)
    flags = f"{layout(row.tp, row.pp, row.zero, row.sp)} --cp {row.cp} --ep {row.ep}"
    flags += f" --micro-batch-size {row.micro} --pipeline-schedule {row.schedule}"
    flags += f" --recompute-granularity {row.recompute}"
    flags += f" --expert-tensor-parallel-size {row.tp if row.split else 1}"
    imported = f"--init-from-hf {tmp_path} {NO_DROPOUT} --optimizer {row.optimizer}"
    imported += " --moe-router-bias-update-rate 0"  # transformers never moves it.
    seeded = f"{EVERYTHING} --num-layers 4 --moe-layer-freq [1,1,0]"

    size = row.tp * row.cp * row.pp * row.dp
    ranks = run_ranks(size, train_each, f"{imported} {flags}", f"{seeded} {flags}")

    reference = train_plainly(model, row.optimizer)
    for (from_transformers, _), with_everything in ranks:
        assert_agree(from_transformers, reference)
        assert_same_run(with_everything, alone(seeded))


def test_a_run_resumes_and_evaluates_at_other_expert_and_micro_batch_sizes(tmp_path):
    flags = f"pretrain {RUN} {EVERYTHING} --train-iters 6 --eval-iters 1 --reset-attention-mask"
    run(tmp_path, f"{flags} --metrics-file whole")
    flags += " --save out --load out --metrics-file parts --exit-interval 2"
    run(tmp_path, f"{flags} --ep 3 --zero-stage 2 --micro-batch-size 4", ranks=3)
    run(tmp_path, f"{flags} --ep 2 --tp 2 --zero-stage 3 --micro-batch-size 3", ranks=4)
    run(tmp_path, f"{flags} --pp 2 --micro-batch-size 6", ranks=2)
    whole, parts = (lines_of(tmp_path / name) for name in ("whole", "parts"))
    assert {"global_load_balancing_loss", "moe/z_loss_layer_1"} < whole[0]["metrics"].keys()
    for got, want in zip(parts, whole, strict=True):
        assert got["metrics"] == pytest.approx(want["metrics"], rel=1e-5)
        assert got["loss"] == pytest.approx(want["loss"], rel=1e-5)
        assert got["grad_norm"] == pytest.approx(want["grad_norm"], rel=1e-5)
    assert parts[-1]["test_loss"] == pytest.approx(whole[-1]["test_loss"], rel=1e-5)


def variants(flags):
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # It traces the same.
    same_bits = "--no-overlap --offload-param --offload-optimizer --recompute-granularity full"
    return [train(f"{flags} {more}", steps=1) for more in ("", same_bits, "--compile")]


def test_overlap_offload_and_recomputation_change_no_bit_and_compiling_only_rounding():
    flags = f"{EVERYTHING} --ep 2 --zero-stage 3 --micro-batch-size 6"
    plain, same, compiled = run_ranks(2, variants, flags)[0]
    assert_identical(same[0], plain[0])
    assert_same_run(compiled, plain)


def test_in_bf16_a_layout_errs_no_more_than_twice_one_process():
    # Every token takes all experts, so no rounding can change a choice.
    flags = f"{EVERYTHING} --moe-router-topk 12 --moe-router-group-topk 3"
    split = f"{flags} --bf16 --ep 2 --tp 2 --sequence-parallel --micro-batch-size 6"
    (steps, _), (exact, _) = run_ranks(4, train, split)[0], alone(flags)
    assert gradient_error(steps, exact) < 2 * gradient_error(alone(f"{flags} --bf16")[0], exact)
    assert gradient_error(steps, exact) < 0.1 * exact[-1].norm
