"""Megatron's indexed dataset: a .bin of bare tokens, and an .idx that cuts it into documents."""

import hashlib
import os
import struct
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from megazero.data.staging import staged
from megazero.errors import UsageError

Integers = NDArray[np.integer[Any]]

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
# Magic, version, token type, documents, boundaries. Lengths, byte offsets and boundaries follow.
_HEADER = struct.Struct("<9sQBQQ")
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_UINT16, _INT32 = 8, 4

# The fingerprint reads this many evenly spaced windows of the .bin, whatever its size.
_WINDOWS, _WINDOW_TOKENS = 64, 2**15
_CHUNK = 2**20  # Index entries written at a time.


@dataclass(frozen=True)
class Header:
    token_type: np.dtype[Any]
    documents: int  # Megatron calls them sequences: they are what GPT training shuffles.
    tokens: int


def read_header(prefix: str) -> Header:
    """Check that the two files are whole and belong together, reading only a few bytes."""
    index_path, tokens_path = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    try:
        with index_path.open("rb") as index, tokens_path.open("rb") as tokens:
            token_type, documents = _check_index(index, index_path)
            if documents == 0:
                raise UsageError(f"{index_path} lists no documents")
            index.seek(_HEADER.size + 4 * (documents - 1))
            (last_length,) = struct.unpack("<i", index.read(4))
            index.seek(_HEADER.size + 12 * documents - 8)
            (last_offset,) = struct.unpack("<q", index.read(8))
            size = tokens.seek(0, os.SEEK_END)
    except FileNotFoundError as error:
        raise UsageError(f"{error.filename} does not exist; {_suggest_prefix(prefix)}") from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or prefix}: {error.strerror}") from None
    _check_size(tokens_path, size, last_offset + last_length * token_type.itemsize, index_path)
    return Header(token_type, documents, size // token_type.itemsize)


def _check_index(index: BinaryIO, path: Path) -> tuple[np.dtype[Any], int]:
    start = index.read(_HEADER.size)
    if start.startswith(b"TNTIDX"):
        raise UsageError(
            f"{path} is in Megatron's old lazy or cached format; preprocess the text again"
        )
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise UsageError(f"{path} is not a Megatron index: it starts with {start[:24]!r}")
    if len(start) < _HEADER.size:
        raise UsageError(f"{path} is truncated: it has only {len(start)} bytes")
    _, version, code, documents, boundaries = _HEADER.unpack(start)
    if version != _VERSION:
        raise UsageError(f"{path} has format version {version}; only {_VERSION} is known")
    if code not in _TOKEN_TYPES:
        raise UsageError(f"{path} does not describe integer tokens: its type code is {code}")
    size, expected = index.seek(0, os.SEEK_END), _HEADER.size + 12 * documents + 8 * boundaries
    if size != expected + documents:  # Multimodal files end with one more byte a document.
        _check_size(path, size, expected, "its header")
    return np.dtype(_TOKEN_TYPES[code]), documents


def _check_size(path: Path, size: int, expected: int, witness: Path | str) -> None:
    if size != expected:
        problem = "is truncated" if size < expected else "is too long"
        raise UsageError(
            f"{path} {problem}: it has {size} bytes and {witness} describes {expected}; "
            "copy or preprocess the dataset again"
        )


def _suggest_prefix(prefix: str) -> str:
    path = Path(prefix)
    stem = path.stem if path.suffix in (".bin", ".idx") else path.name
    folder, stem = (path, "") if path.is_dir() else (path.parent, stem)
    found = [str(index.with_suffix("")) for index in sorted(folder.glob("*.idx"))]
    close = [name for name in found if Path(name).name.startswith(stem) and name != str(path)]
    advice = "a data path is the name that a .bin and an .idx share, without the extension"
    return f"{advice}, such as {close[0]}" if close else advice


class IndexedDocuments:
    """The documents of one dataset. Every token read is checked against the vocabulary."""

    def __init__(self, prefix: str, vocab_size: int) -> None:
        self.name = prefix
        self._header = read_header(prefix)
        self._vocab_size = vocab_size
        count = self._header.documents
        index = np.asarray(np.memmap(f"{prefix}.idx", mode="r"))[_HEADER.size :]
        self.lengths: Integers = index[: 4 * count].view("<i4")
        self._offsets = index[4 * count : 12 * count].view("<i8")
        if self.lengths.min() < 0:
            raise UsageError(f"{prefix}.idx is damaged: it has a document of negative length")
        # Plain reads, not a memory map: a page fault would hold the interpreter's lock against
        # the training thread, and a file that shrinks would end the process with SIGBUS.
        self._descriptor = os.open(f"{prefix}.bin", os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.fingerprint = self._fingerprint()

    def read(self, document: int, start: int, count: int) -> Integers:
        offset = int(self._offsets[document]) + start * self._header.token_type.itemsize
        return self._read_at(offset, count)

    def _read_at(self, offset: int, count: int) -> Integers:
        token_type = self._header.token_type
        size = count * token_type.itemsize
        content = os.pread(self._descriptor, size, offset) if offset >= 0 else b""
        if len(content) < size:
            raise UsageError(
                f"{self.name}.bin has no tokens at byte {offset}: it was truncated while in use, "
                f"or {self.name}.idx is damaged"
            )
        tokens = np.frombuffer(content, token_type)
        if count and (tokens.min() < 0 or int(tokens.max()) >= self._vocab_size):
            wide = tokens.astype(np.int64)
            first = int(np.argmax((wide < 0) | (wide >= self._vocab_size)))
            byte = offset + first * token_type.itemsize
            raise UsageError(
                f"{self.name}.bin has token {tokens[first]} in document "
                f"{np.count_nonzero(self._offsets <= byte) - 1}, beyond the vocabulary of "
                f"{self._vocab_size}; train with the tokenizer that made this dataset"
            )
        return tokens

    def _fingerprint(self) -> str:
        """Reading here also shows a wrong tokenizer at start-up, on every rank at once."""
        hashed = hashlib.sha256(self.lengths.data)
        total, token_type = self._header.tokens, self._header.token_type
        stride = max(_WINDOW_TOKENS, total // _WINDOWS)
        for start in (*range(0, total, stride), max(0, total - _WINDOW_TOKENS)):
            window = self._read_at(start * token_type.itemsize, min(_WINDOW_TOKENS, total - start))
            hashed.update(window.data)
        return hashed.hexdigest()


class DocumentWriter:
    def __init__(self, tokens: BinaryIO, lengths: BinaryIO, token_type: np.dtype[Any]) -> None:
        self._tokens, self._lengths, self._token_type = tokens, lengths, token_type
        self.documents = 0
        self.tokens = 0

    def add(self, tokens: Integers, lengths: Integers) -> None:
        """Append documents, given back to back."""
        self._tokens.write(tokens.astype(self._token_type).data)
        self._lengths.write(lengths.astype("<i4").data)
        self.documents += len(lengths)
        self.tokens += len(tokens)


@contextmanager
def write_documents(prefix: str, vocab_size: int) -> Iterator[DocumentWriter]:
    """Write a dataset in constant memory. A block that fails leaves an earlier one as it was."""
    if vocab_size > 2**31:
        raise UsageError(f"a vocabulary of {vocab_size} does not fit 32-bit tokens")
    code = _UINT16 if vocab_size < 65500 else _INT32  # Megatron's threshold.
    token_type = np.dtype(_TOKEN_TYPES[code])
    index_path = Path(f"{prefix}.idx")
    with (
        staged(index_path) as index,
        staged(Path(f"{prefix}.bin")) as tokens,
        tempfile.TemporaryFile(dir=index_path.parent) as lengths,
    ):
        writer = DocumentWriter(tokens, lengths, token_type)
        yield writer
        index.write(_HEADER.pack(_MAGIC, _VERSION, code, writer.documents, writer.documents + 1))
        for chunk in _chunks(lengths):
            index.write(chunk.data)
        offset = 0
        for chunk in _chunks(lengths):
            sizes = chunk.astype("<i8") * token_type.itemsize
            index.write((offset + sizes.cumsum() - sizes).data)
            offset += int(sizes.sum())
        for start in range(0, writer.documents + 1, _CHUNK):
            stop = min(start + _CHUNK, writer.documents + 1)
            index.write(np.arange(start, stop, dtype="<i8").data)
        # A full disk shows now, while an earlier dataset is still whole. Its index goes first,
        # so that no moment pairs it with the new tokens.
        for file in (tokens, index):
            file.flush()
            os.fsync(file.fileno())
        index_path.unlink(missing_ok=True)


def _chunks(lengths: BinaryIO) -> Iterator[Integers]:
    lengths.seek(0)
    while content := lengths.read(4 * _CHUNK):
        yield np.frombuffer(content, "<i4")
