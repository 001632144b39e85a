"""Time a kernel on the device that runs it.

A short kernel takes the host longer to launch than the card to run. In training the host runs ahead
and that does not show, so it must not show here: the card is held up until all calls are queued,
and then runs them between two events without a gap.
"""

import time
from collections.abc import Callable

import torch

TIMING_SECONDS = 0.02
BATCHES = 3
MOST_CALLS = 100
MOST_QUEUED_CALLS = 10  # CUDA queues about a thousand launches, and then makes the host wait.
CYCLES_PER_SECOND = 3e9  # More than any card has, so a hold lasts at least as long as asked.


class CardQueue:
    """A GPU's current stream, and the host's clock."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)

    def now(self) -> float:
        return time.perf_counter()

    def hold(self, seconds: float) -> None:
        with self._stream:
            torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event


def seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    """The best of a few batches of calls."""
    call()  # Compiles.
    return card_seconds(call, CardQueue(device)) if device.type == "cuda" else _host_seconds(call)


def card_seconds(call: Callable[[], object], queue: CardQueue) -> float:
    def batch(count: int, hold: float) -> tuple[float, float, bool]:
        """A call's seconds on the card and on the host, and whether the host kept ahead."""
        queue.hold(hold)
        began, start = queue.now(), queue.mark()
        for _ in range(count):
            call()
        stop = queue.mark()
        host, ahead = queue.now() - began, not start.query()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / count, host / count, ahead

    card, host, _ = batch(1, 0.0)
    count, times = _calls_for(card, MOST_QUEUED_CALLS), []
    hold = 2 * count * host
    for _ in range(BATCHES):
        card, _, ahead = batch(count, hold)
        times.append(card)
        if not ahead:  # The card may have waited, which only adds time: the next hold is longer.
            hold *= 2
    return min(times)


def _host_seconds(call: Callable[[], object]) -> float:
    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    count = _calls_for(batch(1), MOST_CALLS)
    return min(batch(count) for _ in range(BATCHES))


def _calls_for(seconds: float, most: int) -> int:
    return max(1, round(TIMING_SECONDS / max(seconds, TIMING_SECONDS / most)))
