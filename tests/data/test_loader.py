"""Which rank reads which sample, and reading ahead."""

import itertools
import threading
import time

import numpy as np
import pytest
import torch

from megazero.config.data import DataConfig
from megazero.data.loader import Prefetcher, load_step
from megazero.errors import RunError, UsageError

CPU = torch.device("cpu")
SAMPLES = [np.arange(number, number + 5) for number in range(1, 40)]  # Sample n starts at n + 1.


def load(first, count, rank=0, ranks=1, micro=2, samples=SAMPLES, seed=7, pad=False):
    layout = {"data_rank": rank, "data_size": ranks, "micro_batch_size": micro, "pad": pad}
    return load_step(samples, DataConfig(4), first=first, count=count, seed=seed, eod=0, **layout)


def counted(batches):
    """(sample number, seed) of each row that counts."""
    return [
        (tokens[0].item() - 1, seed.item())
        for batch in batches
        for tokens, seed, mask in zip(batch.tokens, batch.seeds, batch.loss_mask, strict=True)
        if mask.any()
    ]


def test_ranks_take_turns_a_micro_batch_at_a_time():
    numbers = [[number for number, _ in counted(load(12, 12, rank, 3))] for rank in range(3)]
    assert numbers == [[12, 13, 18, 19], [14, 15, 20, 21], [16, 17, 22, 23]]


@pytest.mark.parametrize(("ranks", "micro"), [(4, 1), (2, 2), (3, 4), (5, 1)])
def test_a_step_has_the_same_samples_and_seeds_in_every_layout(ranks, micro):
    whole = counted(load(24, 12, micro=12))
    shares = [load(24, 12, rank, ranks, micro) for rank in range(ranks)]
    assert sorted(counted(itertools.chain(*shares))) == whole
    assert len({len(share) for share in shares}) == 1
    assert len({seed for _, seed in whole + counted(load(24, 12, seed=8))}) == 24


@pytest.mark.parametrize(("count", "samples"), [(7, SAMPLES), (8, SAMPLES[:7])])
def test_a_ragged_end_is_padded_and_each_sample_counts_once(count, samples):
    shares = [load(0, count, rank, 2, samples=samples, pad=True) for rank in range(2)]
    assert [[batch.tokens.shape for batch in share] for share in shares] == [[(2, 4)] * 2] * 2
    assert sorted(number for number, _ in counted(shares[0] + shares[1])) == list(range(7))
    assert sum(batch.loss_mask.sum() for batch in shares[0] + shares[1]) == 7 * 4


def test_a_training_read_past_the_end_is_an_error():
    with pytest.raises(RunError, match="up to 8, and the data ends at 7"):
        load(0, 8, samples=SAMPLES[:7])


def test_the_prefetcher_gives_every_step_in_order():
    with Prefetcher((load(first, 4) for first in range(0, 36, 4)), CPU) as steps:
        assert [counted(step) for step in steps] == [counted(load(n, 4)) for n in range(0, 36, 4)]
        assert next(steps, None) is None


def test_the_prefetcher_runs_a_bounded_way_ahead_and_stops_when_closed():
    made = threading.Semaphore(0)

    def endless():
        while True:
            made.release()
            yield load(0, 2)

    before = set(threading.enumerate())
    with Prefetcher(endless(), CPU, depth=2) as steps:
        next(steps)
        assert all(made.acquire(timeout=10) for _ in range(3))
        time.sleep(0.1)
    assert not made.acquire(blocking=False)
    assert set(threading.enumerate()) <= before


def test_an_error_reaches_the_consumer_after_the_steps_before_it():
    def failing():
        yield load(0, 2)
        raise UsageError("a bad token")

    with Prefetcher(failing(), CPU) as steps:
        assert counted(next(steps)) == counted(load(0, 2))
        with pytest.raises(UsageError, match="a bad token"):
            next(steps)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_prefetcher_delivers_to_the_gpu():
    with Prefetcher([load(0, 4)], torch.device("cuda")) as steps:
        (step,) = steps
    assert all(batch.tokens.is_cuda for batch in step)
    assert counted(step) == counted(load(0, 4))
