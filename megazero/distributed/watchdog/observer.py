"""Samples this process from the monitor's thread, and describes it in a `Status`."""

import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from types import FrameType

from megazero.distributed.watchdog.flight_recorder import Channel, Entry, FlightRecorder
from megazero.distributed.watchdog.gpu_probe import Reading
from megazero.distributed.watchdog.status import History, Status, Wait

# A longer gap between two looks means that this process was starved or suspended, and most
# likely its peers too. It counts for no more than this.
_LONGEST_GAP_SECONDS = 2.0
_STALE_SECONDS = 3.0  # An older reading of the GPU probe is ignored.
COMPUTING = "megazero-computing"  # Begins the name of a thread that runs layers.
_SHORT_HISTORY = 64
_FRAMES = 24
_COMPILERS = (
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "torch/_inductor/runtime/benchmarking.py",
    "triton/compiler/compiler.py",
    "triton/runtime/build.py",
    "triton/testing.py",
)
_IMPORTS = "<frozen importlib"
_HIDDEN_FRAMES = (
    "distributed/watchdog/flight_recorder.py",
    "distributed/watchdog/monitor.py",
    "distributed/work.py",
    "/multiprocessing/",
    "<frozen ",
)


class Observer:
    def __init__(self, recorder: FlightRecorder, now: Callable[[], float] = time.monotonic) -> None:
        self.labels: list[str] = []  # Of the `busy` blocks that are open.
        self.error: str | None = None
        self._recorder, self._now = recorder, now
        self._host = socket.gethostname()
        self._clock, self._last_look = 0.0, now()
        self._progress: object = None
        self._progress_at = self._busy_at = 0.0
        self._since: dict[Entry, float] = {}
        self._reading, self._reading_at = Reading(), 0.0
        self._work: object = None  # What the GPU is computing.
        self._work_at = 0.0

    def look(self, *, last: bool = False) -> Status:
        """The `last` status is never updated, so it counts queued operations as reached."""
        recorder, now = self._recorder, self._now()
        self._clock += min(now - self._last_look, _LONGEST_GAP_SECONDS)
        self._last_look = now
        reading, unanswered = self._read_probe()
        on_device, marker = self._blocking_device(), reading.ticket
        # The GPU stands at whichever of the two was queued first.
        if on_device and marker is not None and marker <= on_device.awaited_after:
            on_device = None
        elif on_device:
            marker = None
        blocking = [*([on_device] if on_device else []), *recorder.blocking_host.copy()]
        self._since = {entry: self._since.get(entry, self._clock) for entry in blocking}
        computing = self._time_computing(marker, reading, unanswered, bool(blocking))
        last_started = on_device.awaited_after if on_device else marker - 1 if marker else None
        progress = (recorder.tickets, recorder.returns, recorder.step, on_device, marker)
        busy = next(iter(self.labels[-1:]), None)
        if progress == self._progress:
            busy = busy or _undeclared_work()
        if busy:
            self._busy_at = self._clock
        if progress != self._progress:
            self._progress, self._progress_at = progress, self._clock
        used = {key: list(c.entries) for key, c in recorder.channels.copy().items() if c.entries}
        return Status(
            host=self._host,
            clock=self._clock,
            step=recorder.step,
            still=self._clock - self._progress_at,
            idle=self._clock - max(self._progress_at, self._busy_at),
            busy=busy,
            computing=computing,
            unanswered=unanswered,
            waits=[
                Wait(e.channel.key, e.number, e.channel.group, e.signature, e.step, self._clock - t)
                for e, t in self._since.items()
            ],
            reached={key: _reached(e, None if last else last_started) for key, e in used.items()},
            digests={key: (e[-1].number, e[-1].digest) for key, e in used.items()},
            error=self.error,
        )

    def in_detail(self, status: Status, disputed: str | None) -> Status:
        """Adds the stack and the latest operations; for a `disputed` channel, all that are kept."""
        channels = self._recorder.channels.copy()
        histories = {
            key: _history(channel, whole=key == disputed)
            for key, channel in channels.items()
            if channel.entries
        }
        waits = [
            replace(
                wait,
                members=list(channels[wait.channel].members),
                repeats=histories[wait.channel].signatures.count(wait.signature),
            )
            for wait in status.waits
        ]
        stack = "" if status.left else "\n  and in another thread:\n".join(map(_format, _frames()))
        return replace(status, waits=waits, histories=histories, stack=stack)

    def _read_probe(self) -> tuple[Reading, float]:
        """An empty reading if the last one is stale, and then its age."""
        probe = self._recorder.probe
        reading = probe.reading if probe else Reading()
        if probe is None or reading != self._reading:
            self._reading, self._reading_at = reading, self._clock
        age = self._clock - self._reading_at
        return (Reading(), age) if age > _STALE_SECONDS else (reading, 0.0)

    def _time_computing(
        self, marker: int | None, reading: Reading, unanswered: float, waits: bool
    ) -> float:
        """For how long the GPU has stood in the same work."""
        work: object = None
        if marker is not None:
            work = "marker", marker
        elif not waits and (reading.backlog or unanswered):  # A wait for a peer causes these too.
            work = "backlog", reading.backlog
        if work is None or work != self._work:
            self._work, self._work_at = work, self._clock
        return self._clock - self._work_at

    def _blocking_device(self) -> Entry | None:
        """With NCCL the host runs ahead; the device stands at the first wait that is not over."""
        awaited = self._recorder.blocking_device
        while awaited:
            receipt = awaited[0].receipt
            assert receipt is not None
            if not receipt.done():
                return awaited[0]
            if receipt.value():
                self.error = "NCCL reported a communication error"
                return awaited[0]
            awaited.popleft()
        return None


def _reached(entries: list[Entry], last_started: int | None) -> int:
    """The last operation that peers can see. One queued on the GPU after that ticket is not."""
    for entry in reversed(entries):
        is_queued = entry.channel.on_gpu or entry.receipt is not None
        if last_started is None or not is_queued or entry.ticket <= last_started:
            return entry.number
    return entries[0].number - 1


def _history(channel: Channel, whole: bool) -> History:
    entries = list(channel.entries)[0 if whole else -_SHORT_HISTORY :]
    signatures, steps = [e.signature for e in entries], [e.step for e in entries]
    return History(channel.group, entries[0].number, signatures, steps)


def _frames() -> list[FrameType]:
    """The main thread's, and those of threads that work for it, such as autograd's."""
    main = threading.main_thread().ident
    working = "Dummy", COMPUTING  # The first is any that Python did not start.
    helpers = {t.ident for t in threading.enumerate() if not t.name.startswith(working)} - {main}
    # Not through a variable: this frame is among them, and the cycle would keep the others, and
    # every tensor that they name, alive until a garbage collection.
    return [
        frame
        for thread, frame in sorted(sys._current_frames().items(), key=lambda item: item[0] != main)
        if thread not in helpers
    ]


def _undeclared_work() -> str | None:
    """Compilation, and the seconds of imports that PyTorch puts off until a first use."""
    for innermost in _frames():
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(innermost)]
        if any(file.endswith(_COMPILERS) for file in files):
            return "compiling"
        importers = (caller for callee, caller in pairwise(files) if callee.startswith(_IMPORTS))
        if any("/torch/" in file or "/triton/" in file for file in importers):
            return "importing modules"
    return None


def _format(innermost: FrameType) -> str:
    """Without source lines: the file system may be what hangs."""
    lines = [
        f"    {frame.f_code.co_filename}:{line} in {frame.f_code.co_qualname}"
        for frame, line in traceback.walk_stack(innermost)
        if not any(part in frame.f_code.co_filename for part in _HIDDEN_FRAMES)
    ]
    return "\n".join(reversed(lines[:_FRAMES]))
