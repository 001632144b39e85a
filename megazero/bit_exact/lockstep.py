"""Runs a rank's slices as coroutines: one at a time, each as far as its next collective.

Each has a thread, as it must stop in the middle of a forward or a backward. The threads never run
side by side, so nothing depends on their timing.
"""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from megazero.distributed.watchdog.observer import COMPUTING
from megazero.errors import UsageError

Value = TypeVar("Value")
Result = TypeVar("Result")


class _Abandoned(BaseException):
    """Another slice has failed."""


class Lockstep:
    def __init__(self, count: int, device: torch.device) -> None:
        self.count = count
        self._device = device
        self._threads = [ThreadPoolExecutor(1, f"{COMPUTING}-{index}") for index in range(count)]
        self._reset()

    def _reset(self) -> None:
        self._turns = [threading.Semaphore(0) for _ in range(self.count)]
        self._place: Hashable = None
        self._values: list[Any] = []
        self._result: Any = None
        self._failed = False

    def run(self, job: Callable[[int], None]) -> None:
        """`job(index)` for each slice. A single one runs on the caller's thread."""
        if self.count == 1:
            job(0)
            return
        modes = _get_current_dispatch_mode_stack()  # A dry run counts memory with one.
        try:
            jobs = [x.submit(self._work, job, n, modes) for n, x in enumerate(self._threads)]
            self._turns[0].release()
            wait(jobs)
        except BaseException:  # As at Ctrl-C. Python's exit would wait for the threads.
            self._failed = True
            self._turns[0].release()
            raise
        self._reset()
        for each in jobs:
            if (error := each.exception()) and not isinstance(error, _Abandoned):
                raise error

    def meet(
        self, index: int, place: Hashable, value: Value, combine: Callable[[list[Value]], Result]
    ) -> Result:
        """Every slice brings a value to the same `place`. All get the result of one `combine`."""
        if self.count == 1:
            return combine([value])
        if self._values and place != self._place:
            raise UsageError(
                f"one tensor slice of a layer is at {self._place}, and another at {place}; all "
                "must call the same parallel layers in the same order"
            )
        self._place = place
        self._values.append(value)
        if index == self.count - 1:
            values, self._values = self._values, []
            self._result = combine(values)
        self._pass_turn(index)
        self._await_turn(index)
        return self._result

    def _work(self, job: Callable[[int], None], index: int, modes: list[Any]) -> None:
        try:
            self._await_turn(index)
            torch.set_num_threads(1)  # Like the device, this is kept for each thread.
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            with ExitStack() as stack:
                # A GPU's backward would run on one thread for all slices, where none could wait.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                for mode in modes:
                    _push_mode(mode)
                    stack.callback(_pop_mode)
                job(index)
            self.meet(index, "its end", None, lambda _: None)
        except BaseException:
            self._failed = True
            raise
        finally:
            self._pass_turn(index)

    def _pass_turn(self, index: int) -> None:
        self._turns[(index + 1) % self.count].release()

    def _await_turn(self, index: int) -> None:
        self._turns[index].acquire()
        if self._failed:
            raise _Abandoned
