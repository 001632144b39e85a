"""The watchdog's interface: what topologies, the trainer and the engine call."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

from megazero.distributed.signals import Listener, discard_output, exit_status, listen
from megazero.distributed.watchdog.diagnosis import SET_UP
from megazero.distributed.watchdog.flight_recorder import WARM_UP, Account
from megazero.distributed.watchdog.monitor import Monitor
from megazero.distributed.watchdog.report import log
from megazero.distributed.watchdog.stall_check import JobInfo
from megazero.distributed.watchdog.stop_request import StopRequest

_Result = TypeVar("_Result")


class Watchdog:
    """One per process, for as long as its process group lasts. A lone rank's watches its GPU."""

    def __init__(self) -> None:
        self.stop = StopRequest()
        self._signals: Listener | None = None
        self._caught = False
        self._catch_lock = threading.Lock()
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
        monitor = _OwnedMonitor(
            store, server_of(store), JobInfo(rank, size, timeout), watchdog.stop
        )
        watchdog._monitor, monitor.owner = monitor, watchdog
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
    def is_last_rank(self) -> bool:
        return self._monitor is None or self._monitor.job.rank == self._monitor.job.size - 1

    @property
    def timeout(self) -> float | None:
        return self._monitor.job.timeout if self._monitor else None

    @property
    def termination_requested(self) -> bool:
        """Whether this rank has been asked to stop."""
        # The listener's thread may not have run yet.
        return bool(self.stop.own or (self._signals and self._signals.received))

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
        """Checksums of the operations so far. Ranks that share a key must share its value."""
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

    def listen_for_signals(self) -> None:
        """From now on a signal to stop sets `termination_requested`. Call it on the main thread."""
        self._signals = listen()
        self._signals.on_signal = lambda number: self.stop.request(number.name)

    def catch_termination(self) -> None:
        """`listen_for_signals`, with the promise that the caller acts on the request."""
        self.listen_for_signals()
        with self._catch_lock:
            self._caught = True

    def await_stop(self) -> str:
        """Block until any rank is asked to stop, and give the cause.

        Before `catch_termination`, a signal ends the process instead.
        """
        cause = self.stop.wait()
        with self._catch_lock:
            if self._monitor and self.stop.own:
                self._monitor.check_for_deaths()
            if not self._caught and cause in signal.Signals.__members__:
                self._abandon(signal.Signals[cause])
        return cause

    def _abandon(self, number: signal.Signals) -> None:
        if self.is_last_rank:
            log(f"stopped by {number.name}, with no result yet and nothing to save")
        discard_output(2)  # The main thread's operations fail as the other ranks go.
        if self._monitor and self._monitor.job.size > 1:
            self._monitor.linger()
            self.leave(excused=True)
        os._exit(exit_status(number))

    def attach(self, device: torch.device, timeout: float | None = None) -> None:
        """Watch `device`, and last as long as the present process group, if there is one."""
        if self._monitor:
            if dist.is_initialized():
                self._monitor.attach()
            if device.type == "cuda":
                self._monitor.watch(device)
            self._monitor.job.timeout = timeout or self._monitor.job.timeout

    def name_ranks(self, describe: Callable[[int], str]) -> None:
        if self._monitor:
            self._monitor.job.describe = describe

    def connect(self, what: str, connect: Callable[[], _Result]) -> _Result:
        """Watch a call that sets up groups, and that the whole world makes."""
        self._groups += 1
        if self._monitor is None:
            return connect()
        recorder, world = self._monitor.recorder, range(self._monitor.job.size)
        return recorder.block(
            recorder.open(recorder.channel(SET_UP, "world", world), what), connect
        )

    def account(
        self, name: str, members: Sequence[int], on_gpu: bool, *, warm_up: bool = False
    ) -> Account | None:
        """The flight recorder's handle for this rank's group, among those connected last."""
        if self._monitor is None:
            return None
        recorder = self._monitor.recorder
        key = f"{self._groups}/{members[0]}"
        channel = recorder.channel(f"{WARM_UP}/{key}" if warm_up else key, name, members, on_gpu)
        return Account(recorder, channel, self._monitor.job.rank)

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
    """The signal's default action, after a check for dead ranks."""
    signal.signal(number, signal.SIG_DFL)
    if (watchdog := Watchdog.running()) and watchdog._monitor:
        watchdog.stop.own = signal.Signals(number).name
        watchdog._monitor.check_for_deaths()
        watchdog._monitor.leave()
    signal.raise_signal(number)


class _OwnedMonitor(Monitor):
    """The thread is how a later `Topology` finds the watchdog."""

    owner: Watchdog
