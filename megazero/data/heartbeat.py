"""Touches a lock file while its parent runs, and removes it if the parent dies.

A process and not a thread, because NumPy's shuffle holds the GIL for minutes. It runs as a script,
and imports nothing of megazero.
"""

import os
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path


def process_state(pid: int) -> str:
    """Linux's letter, such as T for stopped or Z for dead. Empty where it is not known."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0].decode()
    except (OSError, IndexError):
        return ""


def beat(parent: int, lock: Path, interval: float) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to every process.
    while not select.select([sys.stdin], [], [], interval)[0]:  # It ends with the parent.
        if process_state(parent) not in ("T", "t"):
            with suppress(OSError):
                os.utime(lock)
    lock.unlink(missing_ok=True)


if __name__ == "__main__":
    beat(int(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
