"""Matmuls that are cut to hide their collectives, and the choice of the cuts."""

import itertools

import pytest
import torch

from megazero.config.layout import LayoutConfig
from megazero.distributed.topology import Topology
from megazero.tensor_parallel.context import TensorParallel
from megazero.tensor_parallel.overlap import gather_matmul, matmul_reduce, plan_rounds
from megazero.training.tp_overlap import fastest
from tests.ranks import run_ranks
from tests.training.harness import (
    GPT,
    NO_DROPOUT,
    assert_agree,
    assert_identical,
    layout,
    train,
    train_each,
)
from tests.transports import use_late_transport, use_native_collectives


def test_the_rounds_reach_every_peer_once_and_both_ends_agree():
    for ranks in range(2, 10):
        for rounds in range(1, ranks):
            plans = [plan_rounds(rank, ranks, rounds) for rank in range(ranks)]
            for rank, plan in enumerate(plans):
                assert sorted([rank, *(r for each in plan for r in each.ahead)]) == [*range(ranks)]
                for number, (ahead, _, spans) in enumerate(plan):
                    assert ahead == tuple(r for span in spans for r in range(*span))
                    assert all(rank in plans[peer][number].behind for peer in ahead)


def cut_matmuls():
    use_late_transport()
    group, generator = Topology(tensor=4).tensor, torch.Generator().manual_seed(0)
    xs, weights = (torch.randn(4, *shape, generator=generator) for shape in [(12, 5), (5, 7)])
    weight, bias, total = weights[group.rank], torch.arange(7.0), (xs @ weights).sum(0)
    for sequence, rounds in itertools.product((True, False), range(4)):
        parallel = TensorParallel(group, sequence, torch.float32, xs.device, rounds=rounds)
        y, gathered = gather_matmul(parallel, parallel.own_tokens(xs[0]), weight, bias)
        assert torch.equal(gathered, xs[0])
        torch.testing.assert_close(y, xs[0] @ weight + bias)
        reduced = matmul_reduce(parallel, xs[group.rank], weight)
        torch.testing.assert_close(reduced, parallel.own_tokens(total))


def test_cut_matmuls_equal_whole_ones_in_any_number_of_rounds_on_the_slowest_network():
    run_ranks(4, cut_matmuls)


def at_once_then_late(runs):
    use_native_collectives()
    plain = train_each(*(f"{flags} --no-overlap" for flags in runs))
    use_late_transport()
    return plain, train_each(*runs)


def test_cut_collectives_change_no_bit_by_overlapping_and_equal_one_process():
    # More tokens than the output layer takes at once, so that its chunks overlap too.
    flags = f"{GPT} {NO_DROPOUT} --num-layers 1 --micro-batch-size 24 --global-batch-size 24"
    split = "--pipeline-schedule zero-bubble --tp-comm-overlap"
    runs = [f"{flags} {layout(tp=3, sp=sp)} {split}" for sp in (True, False)]
    alone = run_ranks(1, train, flags)[0]
    for plain, late in zip(*run_ranks(3, at_once_then_late, runs)[0], strict=True):
        assert_identical(late, plain)
        assert_agree(late, alone)


@pytest.mark.parametrize(
    ("settings", "rounds"),
    [
        ({}, [0]),
        ({"tensor": 2, "sequence_parallel": True}, [1, 0]),
        ({"tensor": 8, "sequence_parallel": True}, [3, 1, 7, 0]),
        ({"tensor": 8, "sequence_parallel": True, "tp_comm_overlap": True}, [3, 1, 7]),
        ({"tensor": 8}, [0, 3, 1]),
    ],
)
def test_the_cuts_that_a_layout_may_use(settings, rounds):
    assert LayoutConfig(**settings).overlap_rounds == rounds


def test_the_cut_is_chosen_by_its_slowest_rank():
    assert fastest([3, 1, 0], [[1.0, 2.0, 3.0], [4.0, 2.5, 3.0]]) == 1
