"""The sums that have no order, and the slices' turns."""

import math
import random
import threading

import pytest
import torch

from megazero.bit_exact.lockstep import Lockstep
from megazero.bit_exact.sums import from_limbs, to_limbs
from megazero.distributed.watchdog import observer
from megazero.errors import UsageError
from tests.bit_exact.support import GPT as SMALL
from tests.bit_exact.support import pretrain
from tests.metrics.runs import write_counting
from tests.ranks import run_ranks
from tests.training.harness import GPT, make_trainer, own_batches, train, weights

CPU = torch.device("cpu")


def test_limbs_give_one_sum_in_any_order_and_it_is_the_true_one():
    draw = random.Random(0)
    values = [draw.gauss() * 10 ** draw.uniform(-9, 9) for _ in range(5000)]
    sums, plain = set(), set()
    for _ in range(5):
        draw.shuffle(values)
        terms = torch.tensor(values, dtype=torch.float64)
        sums.add(from_limbs(sum(to_limbs(part).sum(0) for part in terms.split(37))).item())
        plain.add(terms.sum().item())
    assert len(plain) > len(sums) == 1
    assert sums.pop() == pytest.approx(math.fsum(values), rel=3e-16)
    assert from_limbs(to_limbs(torch.tensor([1, math.inf]).double()).sum(0)).isnan()


@pytest.mark.parametrize("flags", ["", "--fp16 --loss-scale 1000"])
def test_the_norm_is_that_of_the_gradient(flags):
    ((step,),) = run_ranks(1, train, f"{GPT} --bit-exact {flags}", 1)
    squares = sum(grad.double().square().sum() for grad in step.gradients.values())
    assert step.norm == pytest.approx(math.sqrt(squares), rel=5e-8)


def step_with(value, flags):
    """One rank's first piece of one gradient has this value in it."""
    trainer = make_trainer(f"{GPT} --bit-exact --bit-exact-slices 2 {flags}")
    add, before, planted = trainer.engine._add_gradient, weights(trainer), []

    def faulty(name, integers, piece):
        if name == "layers.1.mlp.up.bias" and trainer.topology.world.rank == 1 and not planted:
            planted.append(piece[0, 0].fill_(value))
        add(name, integers, piece)

    trainer.engine._add_gradient = faulty
    report = trainer.step(own_batches(trainer, 0))
    bad = [name for name, norm in trainer.optimizer.grad_norms().items() if math.isnan(norm)]
    moved = any(not torch.equal(x, before[name]) for name, x in weights(trainer).items())
    return report.grad_norm, bad, moved, trainer.step(own_batches(trainer, 1)).skipped


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e30, 2.0**16, -600.0])
def test_a_term_that_the_integers_cannot_take_skips_the_step_on_every_rank(value):
    for norm, *outcome in run_ranks(2, step_with, value, "--zero-stage 2"):
        assert math.isnan(norm)
        assert outcome == [["layers.1.mlp.up.bias"], False, False]


def test_a_large_term_within_the_range_is_clipped_as_usual():
    for norm, *outcome in run_ranks(2, step_with, 500.0, "--tp 2"):
        assert norm == pytest.approx(500, rel=1e-3)
        assert outcome == [[], True, False]


def test_a_forward_that_overflows_in_a_slice_is_named(tmp_path):
    write_counting(tmp_path)
    flags = "--bit-exact --bit-exact-slices 2 --fp16 --init-method-std 3000 --max-skipped-steps 1"
    assert "the forward pass overflowed in layers.0" in pretrain(tmp_path, f"{SMALL} {flags}")


def test_slices_take_turns_and_share_each_result():
    lockstep, log = Lockstep(3, CPU), []

    def job(index):
        for turn in range(2):
            log.append((index, lockstep.meet(index, turn, 10 * turn + index, tuple)))

    lockstep.run(job)
    assert log == [(i, (0, 1, 2)) for i in range(3)] + [(i, (10, 11, 12)) for i in range(3)]


@pytest.mark.parametrize("failing", range(3))
def test_one_slices_error_ends_the_others_and_is_the_one_raised(failing):
    lockstep = Lockstep(3, CPU)

    def job(index):
        lockstep.meet(index, "first", None, len)
        if index == failing:
            raise KeyError(index)
        lockstep.meet(index, "second", None, len)

    with pytest.raises(KeyError, match=str(failing)):
        lockstep.run(job)
    threads = set()
    lockstep.run(lambda _: threads.add(threading.get_ident()))
    assert len(threads) == 3


@pytest.mark.parametrize("odd", range(2))
def test_slices_that_part_ways_are_refused_and_do_not_hang(odd):
    lockstep = Lockstep(2, CPU)
    with pytest.raises(UsageError, match="all must call the same parallel layers"):
        lockstep.run(lambda index: index == odd and lockstep.meet(index, "a sum", None, len))


def test_the_watchdog_sees_what_a_slice_is_doing():
    lockstep, seen = Lockstep(2, CPU), []

    def a_slow_layer(index):
        if index == 1:
            seen.extend(map(observer._format, observer._frames()))

    lockstep.run(a_slow_layer)
    assert any("a_slow_layer" in stack for stack in seen)
