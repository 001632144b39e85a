"""Lets one process build a file while the others wait, for as long as it runs.

The lock is a file made with O_EXCL, which holds its owner's name and which a heartbeat touches.
It is not flock, which cluster file systems often lack or keep within one machine. A lock that has
been abandoned is not removed, as a second waiter could remove its successor too: the waiters race
for the next number instead. The lock only saves work, and no result depends on it.
"""

import errno
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep

from megazero.data import heartbeat
from megazero.log import prefixed

_BEAT_SECONDS = 1.0
_POLL_SECONDS = 1.0  # In a long wait, as thousands of ranks may be asking one server.
_SILENCE_SECONDS = 30.0  # A holder with no heartbeat for this long is frozen, or gone.
_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 10.0, 120.0
# If this many holders leave no file, the disk is probably full, and each rank must build its own
# copy in memory. They should not queue for that.
_MAX_HOLDERS = 3


def announce(text: str) -> None:
    """For what only this rank knows, or what cannot wait until start-up is over."""
    with suppress(OSError):
        sys.stderr.write(prefixed(text) + "\n")
        sys.stderr.flush()


@contextmanager
def build_lock(target: Path, is_built: Callable[[], bool]) -> Iterator[bool]:
    """Wait for the lock, or until another has built `target`. Yields whether the lock is held."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        number = _acquire(target, is_built)
    except OSError:  # A read-only folder, or a full disk.
        number = None
    with ExitStack() as cleanup:
        if number is not None:
            for earlier in range(number + 1):
                cleanup.callback(_remove, _lock_path(target, earlier))
            with suppress(OSError):
                child = cleanup.enter_context(_start_heartbeat(_lock_path(target, number)))
                cleanup.callback(child.kill)
        yield number is not None


def _acquire(target: Path, is_built: Callable[[], bool]) -> int | None:
    """The number of the lock that was taken."""
    started = beat_seen_at = monotonic()
    report_at = started + _FIRST_REPORT_SECONDS
    number, last_beat, takeover = 0, None, None
    holders: set[str] = set()
    while len(holders) <= _MAX_HOLDERS:
        lock = _lock_path(target, number)
        if _lock_path(target, number + 1).exists():
            number, takeover = number + 1, None
            continue
        if (beat := _read(lock)) is None:
            if number and not _lock_path(target, number - 1).exists():
                number, takeover = 0, None  # The holder has finished, and removed them all.
            elif _create(lock):
                if takeover:
                    announce(takeover)
                return number
            continue

        holder, now, takeover = beat[0], monotonic(), None
        if beat != last_beat:
            last_beat, beat_seen_at = beat, now
        if _is_dead(holder) or now - beat_seen_at > _SILENCE_SECONDS:
            takeover = f"{_describe(holder)} has died or frozen; building {target} in its place"
            number += 1
            continue
        if holder:  # It is empty for a moment, when it has just been made.
            holders.add(holder)
        # Two ranks per machine report, because one of the two may be the holder.
        if now >= report_at and os.environ.get("LOCAL_RANK", "0") in ("0", "1"):
            announce(f"waiting for {_describe(holder)} to build {target} ({now - started:.0f} s)")
            report_at = now + _REPORT_SECONDS
        sleep(min(0.01 + (now - started) / 10, _POLL_SECONDS))
        _refresh(target.parent)
        if is_built():
            break
    return None


def _lock_path(target: Path, number: int) -> Path:
    return target.with_suffix(f".{number}.lock")


def _read(lock: Path) -> tuple[str, int] | None:
    """The holder and its last heartbeat. Opening the file gets past NFS's cache of times."""
    try:
        with lock.open(errors="replace") as file:
            return file.read(), os.fstat(file.fileno()).st_mtime_ns
    except PermissionError:  # Another user's, whose heartbeat still shows.
        with suppress(FileNotFoundError):
            return "", lock.stat().st_mtime_ns
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
    return None


def _create(lock: Path) -> bool:
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        with lock.open("x") as file:
            file.write(f"{os.getpid()} {_machine()}")
    except FileExistsError:
        sleep(0.01)  # NFS may take a while to show the winner's file.
        return False
    except OSError:
        _remove(lock)
        raise
    return True


def _remove(lock: Path) -> None:
    with suppress(OSError):
        lock.unlink()


def _refresh(folder: Path) -> None:
    """NFS remembers that a name was missing, until its folder is opened again."""
    with suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY))


def _start_heartbeat(lock: Path) -> "subprocess.Popen[bytes]":
    arguments = os.getpid(), lock, _BEAT_SECONDS
    return subprocess.Popen(
        [sys.executable, "-I", "-S", heartbeat.__file__, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # It outlives a process group that is killed.
    )


def _machine() -> str:
    """Where a process id means something. Containers may share a host name, but not their ids."""
    namespace = 0
    with suppress(OSError):
        namespace = Path("/proc/self/ns/pid").stat().st_ino
    return f"{socket.gethostname()} {namespace}"


def _is_dead(holder: str) -> bool:
    """Known only on the holder's own machine."""
    pid, _, machine = holder.partition(" ")
    if machine != _machine() or not pid.isdecimal():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return heartbeat.process_state(int(pid)) == "Z"


def _describe(holder: str) -> str:
    words = holder.split()
    return f"process {words[0]} on {words[1]}" if len(words) == 3 else "another process"
