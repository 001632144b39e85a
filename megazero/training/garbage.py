"""Python's full garbage collections, on all ranks at the same steps.

One walks every object of the process, and all ranks wait for the rank that does it. Left to Python,
each rank has its own times, so a large job waits in nearly every step.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERVAL = 100  # Iterations.
_NEVER = 2**31 - 1


@contextmanager
def scheduled_collections() -> Iterator[Callable[[int], None]]:
    """Gives a function to call after each step, with its iteration.

    The young generations stay automatic: they are quick, and free tensors that a cycle holds.
    """
    thresholds, frozen = gc.get_threshold(), False

    def after_step(iteration: int) -> None:
        nonlocal frozen
        if not frozen or iteration % INTERVAL == 0:
            gc.collect()
        if not frozen:  # What has lasted through the first step will stay, so never walk it again.
            gc.freeze()
            gc.set_threshold(*thresholds[:2], _NEVER)
            frozen = True

    try:
        yield after_step
    finally:
        gc.set_threshold(*thresholds)
        if frozen:
            gc.unfreeze()
