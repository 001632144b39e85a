"""Index arrays on disk, shared by ranks and jobs that may race or die.

An entry is one file that appears by renaming, and anyone may build it: all get the same bytes.
Every read is checked against the entry's checksums, and an entry that fails is built again.

Checking a large entry in full is too slow for every rank and start. So one rank does it, when the
file's size or time differs from the stamp that the last check left beside it.
"""

import hashlib
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from megazero.data.build_lock import announce, build_lock
from megazero.data.cache_entry import Arrays, Layout, as_bytes, open_entry, write_entry
from megazero.data.reading import (
    ChecksummedFile,
    FileArray,
    FileChangedError,
    Integers,
    Stamp,
    block_checksums,
)
from megazero.data.staging import staged
from megazero.errors import RunError

_FORMAT = 2  # Raise it when the same key comes to mean other bytes.
_SMALL = 2**20  # Bytes. Every rank checks an entry of up to this size in full.


class IndexCache:
    def __init__(self, folder: Path, notices: list[str]) -> None:
        self._folder, self._notices = folder, notices

    def get(self, key: tuple[object, ...], build: Callable[[], Arrays]) -> Arrays:
        """The one-dimensional arrays that `build` returns, left on disk where possible.

        `build` is kept, and is called again if the entry is damaged later.
        """
        name = hashlib.sha256(repr((_FORMAT, key)).encode()).hexdigest()[:32]
        entry = _Entry(self._folder / f"megazero-{name}.index", build)
        found = entry.obtain(self._notices.append)
        return found if isinstance(found, list) else _Reader(entry, *found).arrays()


_Opened = tuple[ChecksummedFile, Layout]


class _Entry:
    def __init__(self, path: Path, build: Callable[[], Arrays]) -> None:
        self.path, self._build = path, build
        self._stamp_file = path.with_suffix(".checked")
        self._damaged: Stamp | None = None  # Of a file that has failed, whatever its stamp says.

    def obtain(self, notify: Callable[[str], None]) -> _Opened | list[FileArray | Integers]:
        """The open file, or the arrays themselves if they cannot be stored."""
        if opened := self._open_if_trusted():
            return opened
        with build_lock(self.path, lambda: bool(self._open_if_trusted())) as is_locked:
            # Without the lock, the folder cannot take a stamp either, and reads do the checking.
            if opened := self._open_if_trusted() or self._check(in_full=is_locked):
                return opened
            arrays = list(self._build())
            try:
                write_entry(self.path, arrays)
                opened = open_entry(self.path)
            except (OSError, FileChangedError) as error:
                if opened := self._open_if_trusted():  # Another builder has won.
                    return opened
                reason = error.strerror if isinstance(error, OSError) else "the file was damaged"
                notify(
                    f"cannot write to {self.path.parent} ({reason}), so every start builds the "
                    "sample order again; give a writable --data-cache-path"
                )
                return arrays
            self._write_stamp(opened[0])
            return opened

    def distrust(self, contents: ChecksummedFile) -> None:
        self._damaged = contents.file.opened
        with suppress(OSError):  # If this job ends before the repair, the next one looks.
            if self._stamp_file.read_bytes() == _stamp_of(contents):
                self._stamp_file.unlink()

    def _open_if_trusted(self) -> _Opened | None:
        with suppress(OSError, FileChangedError):
            contents, layout = open_entry(self.path)
            if contents.size <= _SMALL:
                contents.verify()
                return contents, layout
            is_checked = self._stamp_file.read_bytes() == _stamp_of(contents)
            if is_checked and contents.file.opened != self._damaged:
                return contents, layout
        return None

    def _check(self, in_full: bool) -> _Opened | None:
        try:
            contents, layout = open_entry(self.path)
            if in_full or self._damaged or contents.size <= _SMALL:
                contents.verify()
                self._write_stamp(contents)
        except OSError:
            if self._damaged:
                announce(f"{self.path} can no longer be read; building it again")
            return None
        except FileChangedError:
            announce(f"{self.path} is damaged; building it again")
            return None
        return contents, layout

    def _write_stamp(self, contents: ChecksummedFile) -> None:
        if contents.size > _SMALL:
            with suppress(OSError), staged(self._stamp_file) as file:
                file.write(_stamp_of(contents))


def _stamp_of(contents: ChecksummedFile) -> bytes:
    """Without the ctime, on which the clients of a network file system may disagree."""
    stamp = contents.file.opened
    return f"{stamp.size} {stamp.modified}\n".encode()


class _Reader:
    """Serves an entry's bytes, from a new copy if the one that is open goes bad."""

    def __init__(self, entry: _Entry, contents: ChecksummedFile, layout: Layout) -> None:
        self._entry, self._layout = entry, layout
        self._contents: ChecksummedFile | bytes = contents
        self._repairing = threading.Lock()

    def arrays(self) -> list[FileArray]:
        sizes = (np.dtype(dtype).itemsize * count for dtype, count in self._layout)
        offsets = itertools.accumulate(sizes, initial=0)
        return [
            FileArray(self._read, offset, dtype, count)
            for offset, (dtype, count) in zip(offsets, self._layout, strict=False)
        ]

    def _read(self, offset: int, size: int) -> bytes:
        for repairs_left in (2, 1, 0):  # A copy that was trusted for its stamp may fail in turn.
            if isinstance(contents := self._contents, bytes):
                return contents[offset : offset + size]
            try:
                return contents.read(offset, size)
            except FileChangedError:
                with self._repairing:
                    if repairs_left and self._contents is contents:
                        self._contents = self._repair(contents)
        raise RunError(
            f"{self._entry.path} is damaged again after each repair; give another --data-cache-path"
        )

    def _repair(self, old: ChecksummedFile) -> ChecksummedFile | bytes:
        self._entry.distrust(old)
        found = self._entry.obtain(announce)
        new = b"".join(as_bytes(found)) if isinstance(found, list) else found[0]
        if (block_checksums([new]) if isinstance(new, bytes) else new.checksums) != old.checksums:
            raise RunError(
                f"{self._entry.path} now holds another order than the one that this run began "
                "with; delete it, and start the run again"
            )
        return new
