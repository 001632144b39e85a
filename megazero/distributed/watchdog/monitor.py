"""The watchdog's two threads: the store thread, which may hang, and the monitor, which does not."""

import os
import sys
import textwrap
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import NoReturn

import torch
import torch.distributed as dist

from megazero.distributed.watchdog.flight_recorder import FlightRecorder
from megazero.distributed.watchdog.gpu_probe import GpuProbe, Runtime
from megazero.distributed.watchdog.observer import Observer
from megazero.distributed.watchdog.processes import System
from megazero.distributed.watchdog.report import details, log
from megazero.distributed.watchdog.stall_check import (
    PATIENCE_SECONDS,
    JobInfo,
    StallChecks,
    Stalled,
    StoreClosed,
)
from megazero.distributed.watchdog.status import Status
from megazero.distributed.watchdog.stop_request import StopRequest
from megazero.distributed.watchdog.store_loss import StoreHost, diagnose_store_loss

STALLED_STATUS = 3  # The exit status of a rank that the watchdog ends.


class Monitor(threading.Thread):
    """Not a daemon: Python waits for it at exit, so it can tell the others that this rank left."""

    def __init__(
        self, store: dist.Store, server: dist.Store, job: JobInfo, stop: StopRequest
    ) -> None:
        """`store` holds only this attempt's keys, and `server` is the same store, unprefixed."""
        super().__init__(name="megazero-watchdog", daemon=False)
        self.job = job
        self.recorder = FlightRecorder(self._hold)
        self.observer = Observer(self.recorder)
        self._stop_request = stop
        self._server: dist.Store | None = server  # Rank 0's reference keeps it serving.
        self._host = StoreHost("its file", is_rank_0=False)
        if isinstance(server, dist.TCPStore):
            is_rank_0 = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            self._host = StoreHost(f"{server.host}:{server.port}", is_rank_0)
            # A connection serves one call at a time, and c10d's may wait for a peer for good.
            store = store.clone()  # type: ignore[attr-defined]
        self._checks = StallChecks(
            dist.PrefixStore("watchdog", store), job, self.recorder, self.observer, stop, System()
        )
        self._period = min(0.25 + job.size / 1024, 1.0)
        self._world: Callable[[], object] | None = None
        self._status = self.observer.look()
        self._published = self._status
        # Unlike an Event, a signal handler may write to it while its thread is doing so.
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._fresh, self._sent = threading.Event(), threading.Event()
        self._leaving = self._excused = self._warned = False
        self._store_error: Exception | None = None  # Why the store thread stopped.
        self._store_thread = threading.Thread(
            target=self._exchange_heartbeats, name="megazero-store", daemon=True
        )

    @property
    def is_current(self) -> bool:
        """False once the process group that it watches has been destroyed."""
        if self._world is None:
            return not self._leaving
        world = dist.group.WORLD
        return not self._leaving and world is not None and world is self._world()

    @property
    def is_attached(self) -> bool:
        return self._world is not None

    def attach(self) -> None:
        """Stop when the present process group does."""
        self._world = weakref.ref(dist.group.WORLD)

    def watch(self, device: torch.device) -> None:
        """Follow this GPU's progress."""
        previous = self.recorder.probe
        if previous and previous.device == device:
            return
        try:
            probe = GpuProbe(Runtime(device))
        except AttributeError as error:
            log(f"the watchdog cannot see a GPU that hangs, with this build of PyTorch: {error}")
            return
        probe.start()
        self.recorder.probe = probe
        if previous:
            previous.stop()

    def publish(self) -> None:
        """Send a heartbeat now: what comes next may hold the GIL for a long time."""
        self._sent.clear()
        self._wake.put(None)
        if self._store_thread.is_alive():
            self._sent.wait(0.1)

    def leave(self, excused: bool = False) -> None:
        self._excused, self._leaving = excused, True
        self._wake.put(None)
        self.join()

    def check_for_deaths(self) -> None:
        """torchrun also sends SIGTERM when a rank has died. If so, name that rank and exit."""
        self._wake.put(None)
        if self._checks.dead():
            self._await_check()

    def linger(self) -> None:
        """Give the other ranks time to read this one's last heartbeat."""
        time.sleep(3 * self._period)

    def run(self) -> None:
        self._store_thread.start()
        while self.is_current and _program_runs():
            self._tick(left=False)
        self._leaving = True
        probe, self.recorder.probe = self.recorder.probe, None
        if probe:  # It must not be in a call when CUDA shuts down.
            probe.stop()
        deadline = time.monotonic() + 2 * PATIENCE_SECONDS
        while self._store_thread.is_alive() and time.monotonic() < deadline:
            self._tick(left=True)
        self._server = None

    def _tick(self, left: bool) -> None:
        status = replace(self.observer.look(last=left), terminated=self._stop_request.own)
        self._status = replace(status, left=left, excused=self._excused)
        self._fresh.set()
        if left:
            self._store_thread.join(self._period)
            return
        self._check_store(status)
        with suppress(Empty):
            self._wake.get(timeout=self._period)

    def _exchange_heartbeats(self) -> None:
        try:
            while not (self._published.left and self._checks.can_leave):
                self._fresh.wait()
                self._fresh.clear()
                status = self._status
                self._checks.exchange(status)
                self._published = status
                self._sent.set()
            if self._host.is_rank_0 and self.job.rank == 0:
                self._checks.close_store()
        except Stalled:
            if self._host.is_rank_0 and self.job.rank == 0 and self.job.size > 1:
                time.sleep(2 * self._period)  # Others still poll for the acknowledgements.
            end_process()
        except (StoreClosed, RuntimeError) as error:
            self._store_error = error

    def _hold(self, error: RuntimeError) -> None:
        """Block a thread whose operation failed until the cause is known: mostly a dead peer."""
        self.observer.error = textwrap.shorten(str(error), 200)
        self._await_check()
        self.observer.error = None

    def _await_check(self) -> None:
        """Returns only if no stall is found."""
        # A round that is already open may have missed the error.
        enough = self._checks.clean_rounds + (1 if self._checks.is_idle else 2)
        deadline = time.monotonic() + 5 * PATIENCE_SECONDS
        self._wake.put(None)
        while self._checks.clean_rounds < enough and time.monotonic() < deadline:
            if self._leaving:
                return
            time.sleep(0.05)

    def _check_store(self, status: Status) -> None:
        """On this thread, because the store thread may be the one that hangs."""
        seconds = status.clock - self._published.clock
        if self._store_error is None and seconds < PATIENCE_SECONDS:
            return
        dead, closed = self._checks.dead(), isinstance(self._store_error, StoreClosed)
        loss = diagnose_store_loss(self.job, self._host, status, seconds, dead, closed=closed)
        if loss and loss.is_stall:
            own = {self.job.rank: self.observer.in_detail(status, None)}
            log("\n".join([loss.text, *details(loss.culprit, own, (), {})]))
            end_process()
        if loss and not self._warned:
            log(loss.text)
            self._warned = True


def _program_runs() -> bool:
    ours = threading.current_thread()
    return any(t.is_alive() and not t.daemon for t in threading.enumerate() if t is not ours)


def end_process() -> NoReturn:
    """An orderly exit would wait for operations that never end."""

    def flush() -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()

    with suppress(RuntimeError):  # No thread starts once Python is shutting down.
        flusher = threading.Thread(target=flush, daemon=True)
        flusher.start()
        flusher.join(0.5)
    os._exit(STALLED_STATUS)
