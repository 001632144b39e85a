"""What the operating system can tell about the ranks on this machine."""

import ctypes
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from megazero.distributed.watchdog.status import ProcessState


def machine() -> str:
    """The same for the ranks of one launcher, which see each other's process ids."""
    node = os.environ.get("GROUP_RANK", "")
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}/{node}"
    except OSError:
        return f"{socket.gethostname()}/{node}"


def process_state(pid: int) -> ProcessState | None:
    """None if there is no /proc, or if it belongs to another PID namespace."""
    if os.path.realpath("/proc/self") != f"/proc/{os.getpid()}":
        return None
    try:
        letter = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"
    except OSError:
        return None
    return "gone" if letter in b"ZX" else "stopped" if letter in b"Tt" else "running"


@dataclass(frozen=True)
class System:
    """All that a stall check asks of the operating system, so that a test can simulate it."""

    machine: str = field(default_factory=machine)
    pid: int = field(default_factory=os.getpid)
    process_state: Callable[[int], ProcessState | None] = process_state
    now: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep


def parent_of(pid: int) -> int:
    """0 where /proc does not tell."""
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[1])
    except OSError:
        return 0


def delay_aborts() -> None:
    """Let the process outlive a call to abort() by six seconds.

    gloo aborts, from a thread of its own, when a peer sends more than was expected, so a rank that
    issues too large a collective kills the healthy ones. No Python handler runs before an abort
    ends the process. With C's sleep() as the handler, that one thread sleeps for SIGABRT's
    number of seconds, in which the watchdog names the mismatch.
    """
    libc = ctypes.CDLL(None)
    libc.signal.argtypes, libc.signal.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
    if theirs := libc.signal(signal.SIGABRT, ctypes.cast(libc.sleep, ctypes.c_void_p)):
        libc.signal(signal.SIGABRT, theirs)
