"""Runs within every fixed limit that this machine still cannot hold."""

import pytest
import torch

from megazero.errors import UsageError
from megazero.training import capacity
from tests.config.runs import BASE_FLAGS, config

LARGE_MODEL = "--num-layers 32 --hidden-size 4096 --num-attention-heads 32"  # 96 GiB of state.


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """16 GiB and no GPU."""
    monkeypatch.setattr(capacity, "host_memory", lambda: 16 * 2**30)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def shortfall(flags, launched=False):
    try:
        capacity.check_capacity(config(flags), launched=launched)
    except UsageError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("flags", "named", "size"),
    [
        ("--train-iters 1e9", "--train-iters 1000000000 x --global-batch-size 2", 22),
        ("--train-tokens 1e12", "--train-tokens 1000000000000", 698),
        ("--eval-iters 1e9", "--eval-iters 1000000000", 22),
        ("--global-batch-size 16e6 --train-iters 1", "--global-batch-size 16000000", 22),
        ("--micro-batch-size 1e5", "--micro-batch-size 100000 x --seq-length 16", 69),
        ("--vocab-size 1e8", "--vocab-size 100000000", 143),
        (LARGE_MODEL, "--hidden-size 4096", 96),
    ],
)
def test_what_cannot_fit_is_named_with_the_limit(flags, named, size):
    message = shortfall(flags)
    assert named in message
    assert f"at least {size} GiB, and the limit is this machine's 16 GiB" in message


def test_a_launchers_rank_needs_room_for_its_own_share_only():
    flags = f"{LARGE_MODEL} --dp 16 --zero-stage 3"
    assert shortfall(flags, launched=True) is None
    assert "the model" in shortfall(flags)
    assert "the model" in shortfall(f"{flags} --zero-stage 1", launched=True)


def test_a_gpu_may_hold_what_the_host_cannot(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert shortfall(LARGE_MODEL) is None
    assert "the limit is 1,024 GiB per GPU" in shortfall(f"{LARGE_MODEL} --num-layers 1000")


def test_more_local_ranks_than_memory_holds_are_refused(refused):
    assert shortfall("--nproc 163") is None
    assert "is 164 ranks" in shortfall("--nproc 164")
    assert "memory sets is 163" in refused("doctor --nproc 100000")


def test_the_command_refuses_before_it_builds_anything(refused):
    assert "whose index takes at least" in refused(f"pretrain {BASE_FLAGS} --train-iters 1e9")
