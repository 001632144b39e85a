"""Each check fails on a training run in which its fault is planted."""

import warnings

import pytest
import torch
import torch.distributed as dist  # noqa: TID251

from tests.cuda.checks import SANITIZED, assert_sound
from tests.cuda.runs import run_function
from tests.cuda.test_engine import train_with


def read_a_value(engine):
    torch.empty((), device="cuda").item()


def read_without_a_sync(engine):
    torch.empty(4).copy_(torch.empty(4, device="cuda"), non_blocking=True)


def copy_from_pageable_memory(engine):
    torch.ones(4).to("cuda", non_blocking=True)


def warn_from_python(engine):
    warnings.warn("planted", stacklevel=1)


def warn_from_cpp(engine):
    """ProcessGroupNCCL logs that a lone send makes a communicator."""
    dist.isend(torch.empty(1, device="cuda"), 1 - engine.global_rank).wait()


def reduce_unequal_sizes(engine):
    world = engine.topology.world
    world._transport.all_reduce(torch.empty(1 + world.rank, device="cuda"), "sum").wait()


def send_to_nobody(engine):
    world = engine.topology.world
    world._transport.exchange({1 - world.rank: torch.empty(1, device="cuda")}, {}).wait()


def write_from_two_streams(engine):
    tensor = torch.zeros(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.add_(1)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (read_a_value, "made 3 host syncs"),
        (read_without_a_sync, "was read 3 times"),
        (copy_from_pageable_memory, "a copy from pageable memory"),
        (warn_from_python, "UserWarning: planted"),
        (warn_from_cpp, r"ProcessGroupNCCL.cpp:\d+\] Warning"),
        (reduce_unequal_sizes, "different collectives"),
        (send_to_nobody, "did not receive"),
        (write_from_two_streams, "CSAN detected a possible data race"),
    ],
)
def test_a_planted_fault_is_found(fault, complaint):
    with pytest.raises(AssertionError, match=complaint):
        run = run_function(train_with, "fp32, ZeRO-0", fault, ranks=2, environment=SANITIZED)
        assert_sound(run, cards=2)
