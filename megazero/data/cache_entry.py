"""The file that holds one entry of the index cache.

First come the arrays, back to back. Then the footer: a line of JSON with the entry's name and each
array's type and length, and a checksum for each block of the arrays. Last come the footer's place
and its own checksum.
"""

import json
import struct
import zlib
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from megazero.data.reading import (
    ChecksummedFile,
    FileArray,
    FileChangedError,
    Integers,
    OpenFile,
    block_checksums,
)
from megazero.data.staging import staged

_TRAILER = struct.Struct("<QI")
_CHUNK = 2**20  # Values.

Arrays = Sequence[FileArray | Integers]
Layout = list[tuple[str, int]]  # Each array's type and length.


def write_entry(path: Path, arrays: Arrays) -> None:
    layout = [(values.dtype.str, len(values)) for values in arrays]
    checksums = block_checksums(as_bytes(arrays)).tobytes()
    footer = json.dumps([path.name, layout]).encode() + b"\n" + checksums
    with staged(path) as file:
        file.writelines(as_bytes(arrays))
        file.writelines([footer, _TRAILER.pack(file.tell(), zlib.crc32(footer))])


def open_entry(path: Path) -> tuple[ChecksummedFile, Layout]:
    """Reads only the footer. Raises FileChangedError if that is damaged, or another entry's."""
    file = OpenFile(path)
    if (end := file.opened.size - _TRAILER.size) > 0:
        size, checksum = _TRAILER.unpack(file.read(end, _TRAILER.size))
        # A footer is a thousandth of its file, so a wrong place must not cause a long read.
        if 0 < end - size < 2**20 + size // 1000:
            footer = file.read(size, end - size)
            if zlib.crc32(footer) == checksum:
                description, _, checksums = footer.partition(b"\n")
                name, layout = json.loads(description)
                if name == path.name:
                    return ChecksummedFile(file, size, array("I", checksums)), layout
    raise FileChangedError(path, "is damaged")


def as_bytes(arrays: Arrays) -> Iterator[memoryview]:
    """In chunks, as an array that lies in a file may be larger than memory."""
    for values in arrays:
        for start in range(0, len(values), _CHUNK):
            yield np.ascontiguousarray(values[start : start + _CHUNK]).view(np.uint8).data
