"""A step's time as compute, exposed communication and pipeline bubble. Compute is the rest."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from megazero.distributed.work import Work


@dataclass(frozen=True)
class TimeSplit:
    compute: float
    communication: float  # Exposed: not overlapped with compute.
    waiting: float  # The pipeline bubble: waiting for another stage's result.


class Stopwatch:
    """Times the waits of the steps that it runs for.

    On a GPU it is the stream that waits, not the host. So two events are queued around each wait,
    and read after the step's one synchronisation, when they have completed.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._running = False
        self._waits: list[tuple[str, float | torch.cuda.Event, float | torch.cuda.Event]] = []

    def timed(self, kind: str, pending: Work) -> Work:
        def wait() -> None:
            if not self._running:  # Asked only now: an operation may start in the step before.
                pending.wait()
                return
            start = self._mark()
            pending.wait()
            self._waits.append((kind, start, self._mark()))

        return Work(wait, receipt=pending.receipt)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._waits, self._running = [], True
        try:
            yield
        finally:
            self._running = False

    def split(self, step_seconds: float) -> TimeSplit:
        """Of the step that it last ran for."""
        communication = waiting = 0.0
        for kind, start, end in self._waits:
            if kind == "receive":
                waiting += _seconds(start, end)
            else:
                communication += _seconds(start, end)
        return TimeSplit(max(0.0, step_seconds - communication - waiting), communication, waiting)

    def _mark(self) -> float | torch.cuda.Event:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _seconds(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return end - start
    # An event that is still ahead is on a side stream, whose waits do not hold the step up.
    return start.elapsed_time(end) / 1000 if end.query() else 0.0
