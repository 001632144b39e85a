"""Megatron's indexed dataset: a .bin of bare tokens, and an .idx that cuts it into documents."""

import bisect
import hashlib
import os
import struct
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from megazero.data.reading import (
    ChecksummedFile,
    FileArray,
    FileChangedError,
    Integers,
    OpenFile,
    Stamp,
    block_checksums,
    read_chunks,
)
from megazero.data.staging import staged
from megazero.errors import UsageError

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
# Magic, version, token type, documents, boundaries. Lengths, byte offsets and boundaries follow.
_HEADER = struct.Struct("<9sQBQQ")
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_UINT16, _INT32 = 8, 4

# The fingerprint reads this many evenly spaced windows of the .bin, whatever its size.
_WINDOWS, _WINDOW_TOKENS = 64, 2**15
_CHUNK = 2**20  # Index entries written at a time.
_RUN = 256  # Documents from one running total of tokens to the next.
_SMALL_BIN = 2**24  # Bytes. A .bin of up to this size is read whole at start-up, for checksums.


@dataclass(frozen=True)
class Header:
    token_type: np.dtype[Any]
    documents: int  # Megatron calls them sequences: they are what GPT training shuffles.
    tokens: int


def read_header(prefix: str) -> Header:
    """Check that the two files are whole and belong together, reading only a few bytes."""
    return _open(prefix)[2]


def _open(prefix: str) -> tuple[OpenFile, OpenFile, Header]:
    try:
        index, tokens = OpenFile(Path(f"{prefix}.idx")), OpenFile(Path(f"{prefix}.bin"))
    except FileNotFoundError as error:
        raise UsageError(f"{error.filename} does not exist; {_suggest_prefix(prefix)}") from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or prefix}: {error.strerror}") from None
    token_type, documents = _check_index(index)
    if documents == 0:
        raise UsageError(f"{index.path} lists no documents")
    (last_length,) = struct.unpack("<i", index.read(_HEADER.size + 4 * (documents - 1), 4))
    (last_offset,) = struct.unpack("<q", index.read(_HEADER.size + 12 * documents - 8, 8))
    size = tokens.opened.size
    _check_size(tokens.path, size, last_offset + last_length * token_type.itemsize, index.path)
    return index, tokens, Header(token_type, documents, size // token_type.itemsize)


def _check_index(index: OpenFile) -> tuple[np.dtype[Any], int]:
    path, size = index.path, index.opened.size
    start = index.read(0, min(size, _HEADER.size))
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
    expected = _HEADER.size + 12 * documents + 8 * boundaries
    if size != expected + documents:  # Multimodal files end with one more byte per document.
        _check_size(path, size, expected, "its header")
    return np.dtype(_TOKEN_TYPES[code]), documents


def _check_size(path: Path, size: int, expected: int, described_by: Path | str) -> None:
    if size != expected:
        problem = "is truncated" if size < expected else "is too long"
        raise UsageError(
            f"{path} {problem}: it has {size} bytes and {described_by} describes {expected}; "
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


class _Index:
    """An open .idx. What it gives is what the file held at start-up, or it raises.

    The fingerprint needs one pass over the lengths, which also gives their checksums. The offsets
    are twice as large and are never read in full: each is compared with the lengths before it.
    """

    def __init__(self, file: OpenFile, header: Header) -> None:
        self._file, self._header = file, header
        self._offsets_at = _HEADER.size + 4 * header.documents
        self.lengths_hash = hashlib.sha256()
        self._totals = array("q", [0])  # The tokens before each run of documents, and in all.
        self._checked = ChecksummedFile(file, self._offsets_at, block_checksums(self._scan()))
        self.lengths = FileArray(self._checked.read, _HEADER.size, "<i4", header.documents)

    def _scan(self) -> Iterator[bytes]:
        yield self._file.read(0, _HEADER.size)
        for chunk in read_chunks(self._file.read, _HEADER.size, self._offsets_at):
            lengths = np.frombuffer(chunk, "<i4")
            if lengths.min() < 0:
                raise UsageError(
                    f"{self._file.path} is damaged: it has a document of negative length"
                )
            self.lengths_hash.update(chunk)
            runs = np.add.reduceat(lengths, np.arange(0, len(lengths), _RUN), dtype=np.int64)
            self._totals.frombytes((self._totals[-1] + runs.cumsum()).tobytes())
            yield chunk

    def tokens_before(self, document: int) -> int:
        run, rest = divmod(document, _RUN)
        lengths = self._checked.read(_HEADER.size + 4 * _RUN * run, 4 * rest)
        return self._totals[run] + int(np.frombuffer(lengths, "<i4").sum(dtype=np.int64))

    def offset(self, document: int) -> int:
        """Of the document's first byte in the .bin."""
        (offset,) = struct.unpack("<q", self._file.read(self._offsets_at + 8 * document, 8))
        if offset == self.tokens_before(document) * self._header.token_type.itemsize:
            return offset
        if self._file.stamp().modified != self._file.opened.modified:
            raise FileChangedError(self._file.path, "was overwritten while in use")
        # An index may leave out or repeat documents of its .bin. Only then do offsets jump.
        if self._totals[-1] == self._header.tokens or offset < 0:
            raise self.damaged(document)
        return offset

    def damaged(self, document: int) -> UsageError:
        return UsageError(
            f"{self._file.path} is damaged: the offset of document {document} does not fit the "
            "documents' lengths; copy or preprocess the dataset again"
        )

    def document_at(self, byte: int) -> int:
        offsets = FileArray(self._file.read, self._offsets_at, "<i8", self._header.documents)
        return bisect.bisect_right(offsets, byte) - 1


class IndexedDocuments:
    """The documents of one dataset, as they were at start-up.

    Every token read is checked against the vocabulary, and every read against a change of file.
    """

    def __init__(self, prefix: str, vocab_size: int) -> None:
        self.name, self._vocab_size = prefix, vocab_size
        index, self._bin, self._header = _open(prefix)
        self._index = _Index(index, self._header)
        self.lengths = self._index.lengths
        self._stamp, size = self._bin.opened, self._bin.opened.size
        self._checked: ChecksummedFile | None = None
        if size <= _SMALL_BIN:
            checksums = block_checksums(read_chunks(self._bin.read, 0, size))
            self._checked = ChecksummedFile(self._bin, size, checksums)
        # Reading here also shows a wrong tokenizer at start-up, on every rank at once.
        self.fingerprint = self._fingerprint(check_vocabulary=True)

    def count_tokens(self, documents: range) -> int:
        """The sum of these documents' lengths, without reading them."""
        before = self._index.tokens_before
        return before(documents.stop) - before(documents.start)

    def read(self, document: int, start: int, count: int) -> Integers:
        width = self._header.token_type.itemsize
        offset = self._index.offset(document) + start * width
        if offset + count * width > self._stamp.size:
            raise self._index.damaged(document)
        content = (self._checked or self._bin).read(offset, count * width)
        # After the read: a write moves the file's times before it changes a byte.
        if (stamp := self._bin.stamp()) != self._stamp:
            self._check_unchanged(stamp)
            self._stamp = stamp
        return self._tokens(content, offset)

    def _tokens(self, content: bytes, offset: int) -> Integers:
        tokens = np.frombuffer(content, self._header.token_type)
        signed = tokens.dtype.kind == "i"
        if content and (int(tokens.max()) >= self._vocab_size or (signed and tokens.min() < 0)):
            wide = tokens.astype(np.int64)
            first = int(np.argmax((wide < 0) | (wide >= self._vocab_size)))
            raise UsageError(
                f"{self.name}.bin has token {tokens[first]} in document "
                f"{self._index.document_at(offset + first * tokens.itemsize)}, beyond the "
                f"vocabulary of {self._vocab_size}; train with the tokenizer that made this dataset"
            )
        return tokens

    def _check_unchanged(self, stamp: Stamp) -> None:
        """The .bin's times have moved, which a chmod or a renaming does too."""
        path = self._bin.path
        if stamp.size != self._stamp.size:
            how = "truncated" if stamp.size < self._stamp.size else "extended"
            raise FileChangedError(path, f"was {how} while in use")
        if self._checked:
            self._checked.verify()
        elif stamp.modified != self._stamp.modified:
            # Samples cannot prove that the rest is as it was.
            raise FileChangedError(path, "was overwritten or touched while in use")
        elif self._fingerprint(check_vocabulary=False) != self.fingerprint:
            # A copy can put the old mtime back.
            raise FileChangedError(path, "was overwritten while in use")

    def _fingerprint(self, check_vocabulary: bool) -> str:
        """Checkpoints store it, so it must never change for the same files."""
        hashed = self._index.lengths_hash.copy()
        total, width = self._header.tokens, self._header.token_type.itemsize
        stride = max(_WINDOW_TOKENS, total // _WINDOWS)
        for start in (*range(0, total, stride), max(0, total - _WINDOW_TOKENS)):
            window = self._bin.read(start * width, min(_WINDOW_TOKENS, total - start) * width)
            hashed.update(window)
            if check_vocabulary:
                self._tokens(window, start * width)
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
