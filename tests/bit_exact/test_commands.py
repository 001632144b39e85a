"""What the flags refuse, and what `verify`, `plan` and `--dry-run` make of them."""

import pytest

from megazero import cli
from megazero.bit_exact import transport
from megazero.diagnostics.dry_run import dry_run
from megazero.planning.memory import MemoryModel
from tests.config.runs import parse, refusal
from tests.models.commands import _commands, run
from tests.planning.support import RECIPES, configured, planner_for
from tests.ranks import run_ranks

MODEL = "--num-layers 2 --hidden-size 64 --num-attention-heads 8"


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--cp 2", "does not go with --context-parallel-size 2"),
        (
            "--num-experts 4 --ep 2",
            "does not go with --num-experts or --expert-model-parallel-size",
        ),
        ("--compile", "does not go with --compile"),
        ("--bit-exact-slices 2 --tp 4", "4 does not divide the run's --bit-exact-slices 2"),
        ("--bit-exact-slices 16 --seq-length 32", "that size): --num-attention-heads 8 is not"),
        ("--tp 4 --seq-length 30", "4 slices, which do not divide --seq-length 30"),
        ("--bit-exact-slices 0", "--bit-exact-slices"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(flags, problem):
    assert problem in refusal(f"{MODEL} --bit-exact {flags}")


def test_the_layout_runs_in_one_form_and_says_so():
    flags = "--tp 2 --micro-batch-size 4 --tp-comm-overlap --make-vocab-size-divisible-by 8"
    parsed = parse(f"{MODEL} --bit-exact {flags}")
    layout, said = parsed.config.layout, "\n".join(parsed.notices)
    assert (layout.micro_batch_size, layout.sequence_parallel) == (1, True)
    assert parsed.config.training.batch == parse(f"{MODEL} {flags}").config.training.batch
    for flag in (
        "--micro-batch-size 4",
        "--sequence-parallel",
        "--tp-comm-overlap",
        "--make-vocab",
    ):
        assert flag in said
    assert "no effect without --bit-exact" in parse(f"{MODEL} --bit-exact-slices 2").notices[0]


VERIFY = f"verify {MODEL} --bf16 --bit-exact --bit-exact-slices 8 --tp 2 --zero-stage 3"


def test_verify_demands_the_same_bits(tmp_path):
    assert "computes what one process does, bit for bit." in run(tmp_path, VERIFY, ranks=4)


def verify_with_terms_in_the_ranks_order(folder):
    """Right to rounding, and so passed without the flag."""
    reduce = transport._SliceTransport._reduce

    def faulty(self, reduction, buffers):
        if self._ranks.size > 1 and reduction == "sum":
            (first, _), (second, _) = buffers
            first += second
            second.zero_()
        return reduce(self, reduction, buffers)

    transport._SliceTransport._reduce = faulty
    return _commands(folder, [VERIFY])[0]


def test_verify_catches_a_sum_in_another_order(tmp_path):
    for status, output in run_ranks(2, verify_with_terms_in_the_ranks_order, tmp_path):
        assert status == 1 and "has other bits than in one process" in output


LLAMA = f"--config {RECIPES}/llama3-8b.yaml --mock-data --num-layers 4 --bit-exact"


@pytest.mark.parametrize(
    "layout",
    [
        "--tp 4 --zero-stage 1",
        "--tp 2 --zero-stage 3 --num-layers 16",
        "--tp 2 --bit-exact-slices 8 --zero-stage 2",
    ],
)
def test_a_plan_has_a_dry_runs_memory_and_bytes(layout):
    config = configured(f"{LLAMA} {layout} --global-batch-size 8", 8)
    (step,), planner = run_ranks(1, dry_run, config, 0), planner_for(config)
    memory = MemoryModel(planner.shares(config.layout)).of_rank(0)
    assert memory.peak == pytest.approx(step.peak_bytes, rel=0.1)
    sent = sum(planner.estimate(config.layout).bytes_sent.values())
    assert sent == pytest.approx(step.bytes_sent.total(), rel=0.02)


def test_plan_offers_only_layouts_that_keep_the_bits(capsys):
    flags = f"{LLAMA} --bit-exact-slices 2 --global-batch-size 64 --gpus 16 --gpu h100-80gb"
    assert cli.main(["plan", *flags.split()]) == 0
    rows = {line[:24].strip(): line[24:].split() for line in capsys.readouterr().out.splitlines()}
    assert set(rows["micro-batch"]) == {"1"}
    assert set(rows["TP x PP x DP"][::5]) <= {"1", "2"}
