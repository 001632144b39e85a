"""Index arrays on disk, shared by ranks and jobs that may race or die.

An entry is one file that appears by renaming, and anyone may build it: all get the same bytes.
So the lock only saves work, and nothing depends on it.
"""

import fcntl
import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from megazero.data.indexed import Integers
from megazero.data.staging import staged

_FORMAT = 1  # Raise it when the same key comes to mean other arrays.
_PATIENCE_SECONDS = 120.0  # After this, a builder is taken to be stuck.


class IndexCache:
    def __init__(self, folder: Path, notices: list[str]) -> None:
        self._folder, self._notices = folder, notices

    def get(self, key: tuple[object, ...], build: Callable[[], list[Integers]]) -> list[Integers]:
        """The one-dimensional arrays that `build` returns, mapped from disk where possible."""
        name = hashlib.sha256(repr((_FORMAT, key)).encode()).hexdigest()[:32]
        path = self._folder / f"megazero-{name}.index"
        if arrays := _load(path):
            return arrays
        with _turn(path.with_suffix(".lock")):
            if arrays := _load(path):
                return arrays
            arrays = build()
            try:
                with staged(path) as file:
                    for array in (np.array([len(arrays)]), *arrays):
                        np.save(file, array)
            except OSError as error:
                if not _load(path):
                    self._notices.append(
                        f"cannot write to {self._folder} ({error.strerror or error}), so every "
                        "start builds the sample order again; give a writable --data-cache-path"
                    )
        return _load(path) or arrays  # The ranks of a node share a mapped copy.


def _load(path: Path) -> list[Integers] | None:
    """An entry is its count of arrays and then each of them, in NumPy's format."""
    try:
        with path.open("rb") as file:
            content = np.asarray(np.memmap(file, mode="r"))
            file.seek(0)
            arrays: list[Integers] = []
            while file.tell() < len(content):
                np.lib.format.read_magic(file)
                (count,), _, dtype = np.lib.format.read_array_header_1_0(file)
                arrays.append(np.frombuffer(content, dtype, count, file.tell()))
                file.seek(file.tell() + arrays[-1].nbytes)
    except (OSError, ValueError):
        return None
    return arrays[1:] if arrays[0][0] == len(arrays) - 1 else None


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Wait for whoever is building. The system frees the lock of a process that dies."""
    lock = None
    with suppress(OSError):  # A read-only folder, or a file system without locks.
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.open("a")
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.05)
    try:
        yield
    finally:
        if lock is not None:
            lock.close()
