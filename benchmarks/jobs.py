"""A training job on local ranks that takes a step whenever it is told to.

Two such jobs can take turns, so that whatever else slows the machine slows both alike.
"""

import functools
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.workloads import Workload
from megazero.data.loader import own_places, own_tokens
from megazero.distributed.rendezvous import host_store
from megazero.kernels import matmul
from megazero.pipeline.batch import MicroBatch
from megazero.training.job import prepare_job
from megazero.training.machine import peak_memory_bytes
from megazero.training.trainer import Trainer, join_job

# Trains on a global batch, and gives this rank's share of its loss.
Step = Callable[[Tensor], float]
# Builds a rank's step.
Contender = Callable[[Workload], Step]

_TIMEOUT_SECONDS = 900
_WARM_UP = 2


@dataclass(frozen=True)
class Megazero:
    flags: str
    onednn: bool = True  # Off, its matrix products are the very ones that the peers call.

    def __call__(self, workload: Workload) -> Step:
        if not self.onednn:
            matmul._mkl_lags = lambda: False
        argv = f"{workload.flags()} {self.flags}".split()
        config = prepare_job(argv, int(os.environ.get("WORLD_SIZE", 1))).config
        trainer = Trainer(config, join_job(config))
        trainer.initialize_weights()
        topology, size = trainer.topology, config.layout.micro_batch_size
        mask = torch.ones(size, workload.seq)
        positions = torch.arange(workload.seq).repeat(size, 1)
        seeds = torch.zeros(size, dtype=torch.int32)
        places = own_places(config.layout, topology.context.rank, workload.seq)

        def step(batch: Tensor) -> float:
            own = batch.split(size)[topology.data.rank :: topology.data.size]
            batches = [MicroBatch(b[:, :-1], b[:, 1:], mask, positions, seeds) for b in own]
            batches = [own_tokens(each, places) for each in batches] if places else batches
            report = trainer.step([each.to(topology.device) for each in batches])
            # In a run this overlaps the next forward. Here the rank is idle between steps.
            trainer.engine.state.synchronize()
            return report.loss / topology.world.size

        return step


@dataclass(frozen=True)
class Measurement:
    seconds: float  # Of the slowest rank.
    loss: float
    peak_bytes: int  # The highest resident size of any rank so far.


class Turns:
    """A rank's end of a `Job`: it calls `begin` and `end` around each step."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._started = pipe, 0.0

    def begin(self) -> None:
        self._pipe.recv()
        if dist.is_initialized():
            dist.barrier()
        self._started = time.perf_counter()

    def end(self, loss_share: float) -> None:
        seconds = time.perf_counter() - self._started
        self._pipe.send((seconds, loss_share, peak_memory_bytes(torch.device("cpu"))))


def stepping(contender: Contender, workload: Workload) -> Callable[[Turns], None]:
    return functools.partial(_step_for_ever, contender, workload)


class Job:
    """Use it as a context manager. Each rank is a fresh process with one thread."""

    def __init__(self, train: Callable[[Turns], None], ranks: int = 2) -> None:
        self._store = host_store(ranks)
        environment = self._store.__enter__()
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in map(str, range(ranks)):
            ours, theirs = context.Pipe()
            own = environment | {"RANK": rank, "LOCAL_RANK": rank}
            process = context.Process(target=_serve, args=(train, own, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def step(self) -> Measurement:
        for pipe in self._pipes:
            pipe.send(None)
        if not all(pipe.poll(_TIMEOUT_SECONDS) for pipe in self._pipes):
            raise TimeoutError(f"a step took more than {_TIMEOUT_SECONDS} s")
        seconds, losses, peaks = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        return Measurement(max(seconds), sum(losses), max(peaks))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._store.__exit__(None, None, None)


def take_turns(
    jobs: Iterable[Callable[[Turns], None]], steps: int, ranks: Iterable[int] | None = None
) -> list[list[Measurement]]:
    """Each job's timed steps. It has two ranks, unless `ranks` says otherwise."""
    sized = zip(jobs, ranks or itertools.repeat(2), strict=False)
    with ExitStack() as stack:
        running = [stack.enter_context(Job(*job)) for job in sized]
        rounds = [[job.step() for job in running] for _ in range(_WARM_UP + steps)]
    return [list(measurements) for measurements in zip(*rounds[_WARM_UP:], strict=True)]


def median_seconds(steps: list[Measurement]) -> float:
    return statistics.median(step.seconds for step in steps)


def median_ratio(above: list[Measurement], below: list[Measurement]) -> float:
    return statistics.median(a.seconds / b.seconds for a, b in zip(above, below, strict=True))


def _serve(train: Callable[[Turns], None], environment: dict[str, str], pipe: Connection) -> None:
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    os.dup2(2, 1)  # Standard output is for the table.
    torch.set_num_threads(1)
    train(Turns(pipe))


def _step_for_ever(contender: Contender, workload: Workload, turns: Turns) -> None:
    step = contender(workload)
    for number in range(2**31):
        batch = workload.batch(number)
        turns.begin()
        turns.end(step(batch))
