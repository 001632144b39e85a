"""The file that holds one entry of the index cache.

First come the arrays, back to back. Then the footer: a line of JSON with the entry's name and each
array's type and length, and a checksum for each block of the arrays. Last come the footer's place
and its own checksum.
"""

import json
import struct
import zlib
from array import array
from pathlib import Path

import numpy as np

from megazero.data.reading import (
    ChecksummedFile,
    FileChangedError,
    Integers,
    OpenFile,
    block_checksums,
)
from megazero.data.staging import staged

_TRAILER = struct.Struct("<QI")

Layout = list[tuple[str, int]]  # Each array's type and length.


def write_entry(path: Path, arrays: list[Integers]) -> None:
    contents = [as_bytes(values) for values in arrays]
    layout = [(values.dtype.str, len(values)) for values in arrays]
    footer = json.dumps([path.name, layout]).encode() + b"\n" + block_checksums(contents).tobytes()
    trailer = _TRAILER.pack(sum(map(len, contents)), zlib.crc32(footer))
    with staged(path) as file:
        file.writelines([*contents, footer, trailer])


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


def as_bytes(values: Integers) -> memoryview:
    return np.ascontiguousarray(values).view(np.uint8).data
