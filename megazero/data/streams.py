"""Corpus files as text, whatever compresses or encodes them. The content decides, not the name."""

import bz2
import gzip
import importlib
import io
import json
import lzma
import zlib
from types import ModuleType
from typing import Any

from megazero.errors import UsageError

# What a damaged or unreadable file raises.
READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)

_ZSTD_FRAMES = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a skippable one.


def optional_package(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UsageError(
            f"{purpose} needs the {name.partition('.')[0]} package; "
            "run `pip install 'megazero[corpora]'`"
        ) from None


def as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Line ends become \\n. Bytes that are not UTF-8 become surrogates, to be named by line."""
    stream = _decompressed(file)
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape")


def _decompressed(file: io.BufferedReader) -> Any:
    start = file.peek(10)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(_ZSTD_FRAMES):
        return io.BufferedReader(_ZstdReader(file), 2**16)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.BZ2File(file)
    return file


class _ZstdReader(io.RawIOBase):
    """zstandard's own reader takes a truncated file for a whole one."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._library = optional_package("zstandard", f"reading {file.name}")
        # The largest window, which `zstd --long=31` uses.
        self._decompressor = self._library.ZstdDecompressor(max_window_size=2**31)
        self._file, self._frame = file, self._decompressor.decompressobj()
        self._output = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            # Small pieces, because each comes out whole and may grow 30,000-fold.
            piece = (self._frame.eof and self._frame.unused_data) or self._file.read(2048)
            if not piece:
                if self._frame.eof:
                    return 0
                raise EOFError("the zstd stream is truncated")
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            try:
                self._output = memoryview(self._frame.decompress(piece))
            except self._library.ZstdError as error:
                raise OSError(str(error)) from error
        count = min(len(buffer), len(self._output))
        buffer[:count], self._output = self._output[:count], self._output[count:]
        return count
