"""Ends a job in which a rank has frozen, died or gone its own way, and says which."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

from megazero.distributed.watchdog.diagnosis import SET_UP
from megazero.distributed.watchdog.flight_recorder import WARM_UP, Account
from megazero.distributed.watchdog.monitor import Monitor
from megazero.distributed.watchdog.stall_check import Terms

_Result = TypeVar("_Result")


class Watchdog:
    """A process has one, for as long as its process group lasts. Alone, it watches its GPU."""

    def __init__(self) -> None:
        self.termination_requested = False
        self._step: int | None = None
        self._monitor: _OwnedMonitor | None = None
        self._groups = 0

    @classmethod
    def running(cls) -> "Watchdog | None":
        for thread in threading.enumerate():
            if isinstance(thread, _OwnedMonitor):
                if thread.is_current:
                    return thread.owner
                thread.leave()
        return None

    @classmethod
    def start(cls, store: dist.Store, rank: int, size: int, timeout: float) -> "Watchdog":
        """`store` must hold no keys of an earlier watchdog."""
        watchdog = cls()
        monitor = _OwnedMonitor(store, server_of(store), Terms(rank, size, timeout))
        watchdog._monitor, monitor.owner = monitor, watchdog
        monitor.is_terminated = lambda: watchdog.termination_requested
        monitor.start()
        on_main_thread = threading.current_thread() is threading.main_thread()
        if size > 1 and on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _end_by_signal)
        return watchdog

    @property
    def is_attached(self) -> bool:
        """Whether it watches a process group."""
        return self._monitor is not None and self._monitor.is_attached

    @property
    def step(self) -> int | None:
        """The current iteration."""
        return self._step

    @step.setter
    def step(self, step: int | None) -> None:
        self._step = step
        if self._monitor:
            self._monitor.recorder.begin_step(step)

    @property
    def digests(self) -> dict[str, int]:
        """Of the operations so far. Ranks that give the same key must give the same value."""
        channels = self._monitor.recorder.channels.copy().values() if self._monitor else ()
        latest = (channel.entries[-1] for channel in channels if channel.entries)
        return {f"{entry.channel.key}#{entry.number}": entry.digest for entry in latest}

    @contextmanager
    def busy(self, label: str) -> Iterator[None]:
        """Slow work that is not a stall. `label` completes "rank 2 is ...", as in "saving".

        Operations inside it are watched like any other.
        """
        labels = self._monitor.observer.labels if self._monitor else []
        labels.append(label)
        try:
            if self._monitor:
                self._monitor.publish()
            yield
        finally:
            labels.remove(label)

    def catch_termination(self) -> None:
        """From now on SIGTERM sets `termination_requested`. Call it on the main thread."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "termination_requested", True))

    def attach(self, device: torch.device, timeout: float | None = None) -> None:
        """Watch `device`, and last as long as the present process group, if there is one."""
        if self._monitor:
            if dist.is_initialized():
                self._monitor.attach()
            if device.type == "cuda":
                self._monitor.watch(device)
            self._monitor.terms.timeout = timeout or self._monitor.terms.timeout

    def name_ranks(self, describe: Callable[[int], str]) -> None:
        if self._monitor:
            self._monitor.terms.describe = describe

    def connect(self, what: str, connect: Callable[[], _Result]) -> _Result:
        """Watch a call that sets up groups, and that the whole world makes."""
        self._groups += 1
        if self._monitor is None:
            return connect()
        recorder, world = self._monitor.recorder, range(self._monitor.terms.size)
        return recorder.block(
            recorder.open(recorder.channel(SET_UP, "world", world), what), connect
        )

    def account(
        self, name: str, members: Sequence[int], on_gpu: bool, *, warm_up: bool = False
    ) -> Account | None:
        """For this rank's group among those that were connected last."""
        if self._monitor is None:
            return None
        recorder = self._monitor.recorder
        key = f"{self._groups}/{members[0]}"
        channel = recorder.channel(f"{WARM_UP}/{key}" if warm_up else key, name, members, on_gpu)
        return Account(recorder, channel, self._monitor.terms.rank)

    def leave(self, *, excused: bool = False) -> None:
        """Stop watching. No diagnosis is printed for a rank that is `excused`."""
        if self._monitor:
            self._monitor.leave(excused)


def server_of(store: dist.Store) -> dist.Store:
    """`store` without its prefixes."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _end_by_signal(number: int, _: object) -> None:
    """The signal's usual effect, once the watchdog has had its say."""
    signal.signal(number, signal.SIG_DFL)
    if (watchdog := Watchdog.running()) and watchdog._monitor:
        watchdog.termination_requested = True
        watchdog._monitor.leave_on_signal()
    signal.raise_signal(number)


class _OwnedMonitor(Monitor):
    """The thread is how a later `Topology` finds the watchdog."""

    owner: Watchdog
