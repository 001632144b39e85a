"""Supervises the local launcher's ranks: forwards signals, and reports why a job failed."""

import os
import signal
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple, Self

from megazero.distributed.signals import STOP_SIGNALS, Listener, describe_exit, exit_status
from megazero.distributed.watchdog.diagnosis import STARVATION_SECONDS
from megazero.distributed.watchdog.monitor import STALLED_STATUS
from megazero.distributed.watchdog.processes import process_state
from megazero.distributed.watchdog.report import log, ranks
from megazero.errors import RunError

_GRACE_SECONDS = 5  # For the other ranks to report, once one has failed.
_STALLED_GRACE_SECONDS = 1  # Live ranks have the verdict already; the rest are frozen.
_TICK_SECONDS = 0.2


class Failure(NamedTuple):
    """From a rank that has raised an error. The first one counts: the rest fail because of it."""

    time: float  # The launcher's own findings take small numbers, to go first.
    status: int
    message: str  # Empty if the ranks have said why.


class Left(NamedTuple):
    """From a rank whose job has ended well. No watchdog runs from then on."""

    timeout: float


class Supervisor:
    """No rank outlives its `with` block."""

    def __init__(self, signals: Listener, upload_seconds: float) -> None:
        self._signals, self._upload_seconds = signals, upload_seconds
        self._processes: list[BaseProcess] = []
        self._running: dict[int, Connection] = {}  # By rank.
        self._failures: list[Failure] = []
        self._clock = 0.0  # It stands still while this process is suspended, as by Ctrl-Z.
        self._deadline = float("inf")  # At which the ranks that remain are killed.
        self._left_at, self._timeout = float("inf"), 0.0
        self._warned = False

    def __enter__(self) -> Self:
        self._signals.on_signal = self._forward
        self._signals.on_second_interrupt = self._abort
        return self

    def __exit__(self, *_: object) -> None:
        self._running.clear()
        for process in self._processes:
            process.kill()
        deadline = time.monotonic() + _GRACE_SECONDS
        for rank, process in enumerate(self._processes):
            process.join(max(0, deadline - time.monotonic()))
            if process.exitcode is None:
                log(f"waiting: rank {rank} outlasts SIGKILL: suspect a driver or a file system")

    def add(self, process: BaseProcess, pipe: Connection) -> None:
        self._processes.append(process)
        self._running[len(self._processes) - 1] = pipe

    def wait(self) -> int:
        """The job's exit status."""
        if early := self._signals.received:  # It came before all ranks had started.
            self._stopped_by(early, "")
        while self._running and self._clock < self._deadline:
            started = time.monotonic()
            wait([self._processes[rank].sentinel for rank in self._running], _TICK_SECONDS)
            self._clock += min(time.monotonic() - started, 5 * _TICK_SECONDS)
            for rank in list(self._running):
                self._poll(rank)
            if self._running and not self._failures:
                self._check_stragglers()
        if not self._failures:
            return 0
        _, status, message = min(self._failures)
        if message:
            log(message)
        return status

    def _forward(self, number: signal.Signals) -> None:
        for rank in self._running.copy():
            if pid := self._processes[rank].pid:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _abort(self) -> None:
        self._fail(Failure(-1, exit_status(signal.SIGINT), "stopped by a second Ctrl-C"), 0)

    def _stopped_by(self, number: signal.Signals, recipient: str) -> None:
        self._fail(Failure(0, exit_status(number), f"stopped by {number.name}{recipient}"), 0)

    def _fail(self, failure: Failure, grace: float) -> None:
        self._failures.append(failure)
        self._deadline = min(self._deadline, self._clock + grace)

    def _poll(self, rank: int) -> None:
        code, pipe = self._processes[rank].exitcode, self._running[rank]
        with suppress(EOFError):
            while pipe.poll():
                message = pipe.recv()
                if isinstance(message, Failure):
                    self._fail(message, _GRACE_SECONDS)
                    code = 0  # Its exit will tell nothing more.
                else:
                    self._left_at = min(self._left_at, self._clock)
                    self._timeout = max(message.timeout, STARVATION_SECONDS)
        if code is not None:
            self._exited(rank, code)

    def _exited(self, rank: int, code: int) -> None:
        del self._running[rank]
        if code == STALLED_STATUS:
            self._fail(Failure(float("inf"), RunError.exit_status, ""), _STALLED_GRACE_SECONDS)
        elif code in map(exit_status, STOP_SIGNALS):
            self._fail(Failure(1, code, ""), _GRACE_SECONDS)
        elif -code in STOP_SIGNALS:
            recipient = "" if self._signals.received else f" to rank {rank}"
            self._stopped_by(signal.Signals(-code), recipient)
        elif code:
            self._fail(Failure(0, 1, f"rank {rank} {describe_exit(code)}"), _GRACE_SECONDS)

    def _check_stragglers(self) -> None:
        waited = self._clock - self._left_at
        if waited < self._timeout:
            return
        pids = {rank: self._processes[rank].pid or 0 for rank in self._running}
        frozen = [rank for rank, pid in pids.items() if process_state(pid) == "stopped"]
        late = frozen or list(pids)
        text = (
            f"{ranks(late)} {'has' if len(late) == 1 else 'have'} not exited {waited:.0f} s "
            "after the job's last operation"
        )
        may_upload = not frozen and late == [len(self._processes) - 1]
        if not may_upload or waited >= self._timeout + self._upload_seconds:
            cause = ": frozen by a signal or a debugger" if frozen else ""
            self._fail(Failure(0, RunError.exit_status, f"stalled: {text}{cause}"), 0)
        elif not self._warned:
            log(f"waiting: {text}; it has {self._upload_seconds:.0f} s more to upload its logs")
            self._warned = True
