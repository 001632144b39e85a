"""The signals that ask a command to stop. Loads without torch."""

import atexit
import functools
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from megazero.errors import RunError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# One Ctrl-C can arrive twice: from the terminal, and from a parent that passes it on.
ECHO_SECONDS = 0.25


def exit_status(number: int) -> int:
    """What a shell reports for a process that this signal has killed."""
    return 128 + number


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


class StoppedBySignal(RunError):
    """A signal has ended a command before it had a result."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status(number)


class Listener:
    """Receives the signals on a thread of its own. The callbacks must not block.

    A Python handler runs on the main thread, which may be in a collective or in CUDA for minutes.
    """

    # Whether a second Ctrl-C is for this process to act on. The local launcher acts for its ranks.
    counts_interrupts = True

    def __init__(self) -> None:
        self.received: signal.Signals | None = None  # The first signal.
        self.on_signal: Callable[[signal.Signals], None] = lambda _: None
        self.on_second_interrupt: Callable[[], None] = _exit_at_once
        self._interrupted_at: float | None = None
        # One that is ignored, as nohup does with SIGHUP, stays so.
        self._caught = [
            number
            for number in STOP_SIGNALS
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN
        ]
        self._pipe, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in self._caught:
            signal.signal(number, self._note)
        atexit.register(self._at_exit)
        threading.Thread(target=self._listen, name="megazero-signals", daemon=True).start()

    def _note(self, number: int, _: object = None) -> None:
        self.received = self.received or signal.Signals(number)

    def _listen(self) -> None:
        while True:
            (number,) = os.read(self._pipe, 1)
            if number not in self._caught:
                continue
            self._note(number)
            discard_lost_output()
            if self.counts_interrupts and self._is_second_interrupt(number):
                self.on_second_interrupt()
            else:
                self.on_signal(signal.Signals(number))

    def _is_second_interrupt(self, number: int) -> bool:
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic() if number == signal.SIGINT else None
            return False
        # torchrun passes the first Ctrl-C on as it is, and the second as SIGTERM.
        if number == signal.SIGTERM:
            return "TORCHELASTIC_RUN_ID" in os.environ
        return number == signal.SIGINT and time.monotonic() - self._interrupted_at > ECHO_SECONDS

    def _at_exit(self) -> None:
        """Python drops its handlers next, and a late signal would fail a run that ended well."""
        discard_lost_output()
        for number in set(self._caught) - {signal.SIGINT}:
            signal.signal(number, signal.SIG_IGN)


@functools.cache
def listen() -> Listener:
    """Catch the signals for the rest of this process's life. Call it on the main thread."""
    return Listener()


def discard_lost_output() -> None:
    """A terminal that has hung up, or a pipe whose reader has gone, fails every write and flush."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, 0)
    for descriptor, events in streams.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            discard_output(descriptor)


def discard_output(descriptor: int) -> None:
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def _exit_at_once() -> None:
    os._exit(exit_status(signal.SIGINT))
