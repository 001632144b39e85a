"""The benchmarks do equal work on both sides. Their timings are no part of the tests."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks import step_bench
from benchmarks.compare import RACES
from benchmarks.jobs import Megazero
from benchmarks.workloads import Workload
from tests.ranks import run_ranks

TINY = Workload(layers=2, hidden=16, heads=4, seq=8, vocab=64, micro_batch=1, global_batch=4)


def loss_shares(contender):
    step = contender(TINY)
    return [step(TINY.batch(number)) for number in range(3)]


@pytest.mark.parametrize("name", ["zero1", "fsdp2", "tensor", "pipeline"])
def test_a_peer_trains_to_the_same_losses(name):
    ours, theirs = (
        [sum(shares) for shares in zip(*run_ranks(2, loss_shares, contender), strict=True)]
        for contender in (Megazero(RACES[name].flags), RACES[name].peer)
    )
    assert ours == pytest.approx(theirs, rel=1e-6)


def first_losses_in_bf16():
    contenders = Megazero("--bf16"), step_bench.plain_pytorch
    return [contender(TINY)(TINY.batch(0)) for contender in contenders]


def test_the_step_benchmarks_peer_computes_the_same_loss():
    ((ours, theirs),) = run_ranks(1, first_losses_in_bf16)
    assert ours == pytest.approx(theirs, rel=2**-8)


def benchmark_a_peer_that_does_other_work():
    step_bench.plain_pytorch = lambda workload: lambda batch: 1.0
    with pytest.raises(SystemExit, match="unequal work"):
        list(step_bench.lines())


def test_the_step_benchmark_gives_no_ratio_for_unequal_work():
    run_ranks(1, benchmark_a_peer_that_does_other_work)


MODULES = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}


@pytest.mark.parametrize("name", sorted(MODULES - {"learning_curves"}))  # That needs matplotlib.
def test_a_benchmark_imports(name):
    """Nothing else runs most of them, so this is what notices a renamed internal."""
    importlib.import_module(f"benchmarks.{name}")
