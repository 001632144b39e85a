"""Reading files that someone may change while they are open.

Nothing here maps a file. A map of a file that shrinks ends the process with SIGBUS, and a page
fault holds the GIL against the training thread. Ranks share the system's page cache either way.
"""

import os
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megazero.errors import UsageError

Integers = NDArray[np.integer[Any]]
Fields = dict[str, NDArray[Any]]  # One sample's tokens, labels, loss_mask and so on.
PADDING = "megazero.padding"  # A key among them, for the loader: where there is no token.

_BLOCK = 4096  # Bytes under one checksum: a page, so that checking a value reads no other page.
_CHUNK = 2**20  # Bytes read at a time in a long read.


class FileChangedError(UsageError):
    def __init__(self, path: Path, how: str) -> None:
        super().__init__(f"{path} {how}; restore it if need be, and start the run again")


class Stamp(NamedTuple):
    size: int
    modified: int  # The mtime: moved by a write, and by touch.
    changed: int  # The ctime: moved by those, and by chmod, renaming and the like.


class OpenFile:
    """Stays the same file when its name is given to another, or removed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.opened = self.stamp()

    def stamp(self) -> Stamp:
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:
            raise self._unreadable(error) from None
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def read(self, offset: int, size: int) -> bytes:
        try:
            content = os.pread(self._descriptor, size, offset)
        except OSError as error:  # NFS loses an open file that another machine removes.
            raise self._unreadable(error) from None
        if len(content) < size:
            raise FileChangedError(self.path, "was truncated while in use")
        return content

    def _unreadable(self, error: OSError) -> FileChangedError:
        return FileChangedError(self.path, f"cannot be read ({error.strerror})")


def read_chunks(read: Callable[[int, int], bytes], start: int, stop: int) -> Iterator[bytes]:
    for offset in range(start, stop, _CHUNK):
        yield read(offset, min(_CHUNK, stop - offset))


def block_checksums(chunks: Iterable[bytes | memoryview]) -> "array[int]":
    """The CRC-32 of each block of these bytes, however they are cut into chunks."""
    checksums, size = array("I"), 0
    for chunk in chunks:
        view, rest = memoryview(chunk), -size % _BLOCK
        if rest:
            checksums[-1] = zlib.crc32(view[:rest], checksums[-1])
        checksums.extend(
            zlib.crc32(view[at : at + _BLOCK]) for at in range(rest, len(view), _BLOCK)
        )
        size += len(view)
    return checksums


class ChecksummedFile:
    """The first `size` bytes of a file. A read gives what the checksums describe, or raises."""

    def __init__(self, file: OpenFile, size: int, checksums: "array[int]") -> None:
        self.file, self.size, self.checksums = file, size, checksums

    def read(self, offset: int, size: int) -> bytes:
        first, end = offset // _BLOCK, -(-(offset + size) // _BLOCK)
        start = first * _BLOCK
        content = self.file.read(start, min(end * _BLOCK, self.size) - start)
        if end == first + 1:  # The usual case, in a third of the time.
            intact = zlib.crc32(content) == self.checksums[first]
        else:
            intact = block_checksums([content]) == self.checksums[first:end]
        if not intact:
            raise FileChangedError(self.file.path, "was overwritten while in use")
        return content[offset - start : offset - start + size]

    def verify(self) -> None:
        for _ in read_chunks(self.read, 0, self.size):
            pass


class FileArray:
    """A one-dimensional array that stays in its file. A slice, or `np.asarray`, makes a copy."""

    def __init__(
        self, read: Callable[[int, int], bytes], offset: int, dtype: DTypeLike, count: int
    ) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self._read, self._offset, self._indices = read, offset, range(count)

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, key: int | np.integer[Any]) -> int: ...

    @overload
    def __getitem__(self, key: slice) -> Integers: ...

    def __getitem__(self, key: int | np.integer[Any] | slice) -> int | Integers:
        if not isinstance(key, slice):
            width = self.dtype.itemsize
            content = self._read(self._offset + self._indices[key] * width, width)
            return np.frombuffer(content, self.dtype).item()
        if not (wanted := self._indices[key]):
            return np.empty(0, self.dtype)
        low, high = sorted((wanted[0], wanted[-1]))
        return self._copy(low, high + 1)[:: wanted.step]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Integers:
        return np.asarray(self[:], dtype)

    def _copy(self, start: int, stop: int) -> Integers:
        width = self.dtype.itemsize
        values = np.empty(stop - start, self.dtype)
        room = values.view(np.uint8).data
        for chunk in read_chunks(
            self._read, self._offset + start * width, self._offset + stop * width
        ):
            room[: len(chunk)] = chunk
            room = room[len(chunk) :]
        return values
