"""Documents or records from JSON, plain text, CSV and Parquet files, streamed in batches."""

import glob
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megazero.data.records import Unreadable, csv_rows, json_values
from megazero.data.streams import READ_ERRORS, as_text, optional_package
from megazero.errors import UsageError

# "array" is JSON on a single line, whose records are numbered as its items.
Format = Literal["jsonl", "text", "parquet", "json", "array", "csv"]
# A line or row number, and a line of JSON, or the values of the keys, or why there are none.
Record = tuple[int, str | tuple[Any, ...] | UsageError]

MAX_DOCUMENT_SIZE = 2**24
_BATCH_CHARACTERS, _BATCH_RECORDS = 2**19, 2**13
_PARQUET_ROWS = 64

_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$")
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jl")
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", "")
_JSON_START = re.compile(r'\s*\{\s*"[^"]*"\s*:')


@dataclass(frozen=True)
class Corpus:
    files: tuple[Path, ...]
    keys: tuple[str, ...] = ("text",)
    format: Format | None = None  # None: by each file's name and content.
    text_document: Literal["line", "paragraph", "file"] = "line"
    max_document_size: int = MAX_DOCUMENT_SIZE  # In characters.
    skip_bad_lines: bool = False
    # Records are objects with any of the `keys`, and may also come as a JSON array or as CSV.
    structured: bool = False


@dataclass(frozen=True)
class Batch:
    """Records of one file. JSON is still unparsed, so that workers share that cost."""

    path: Path
    format: Format
    keys: tuple[str, ...]
    records: list[Record]
    bytes_read: int  # Of the whole corpus on disk, so far.

    def texts(self, record: Record) -> tuple[str, ...]:
        """One text for each key; a null is empty. Raises UsageError, without the place."""
        if not isinstance(values := record[1], tuple):
            fields = self.fields(record)
            for key in self.keys:
                if key not in fields:
                    raise UsageError(f"there is no key {_absent(key, list(fields))}")
            values = tuple(fields[key] for key in self.keys)
        return tuple(map(checked_text, self.keys, values))

    def fields(self, record: Record) -> dict[str, Any]:
        """Of a line of JSON, or any record of a structured corpus. Raises as `texts` does."""
        content = record[1]
        if isinstance(content, UsageError):
            raise content
        assert isinstance(content, str)
        return _parse(content)

    def located(self, record: Record, problem: Exception) -> UsageError:
        return _located(self.path, self.format, record[0], problem)


def find_files(patterns: Iterable[str], flag: str = "--input") -> tuple[Path, ...]:
    """Patterns in the order given, and each one's matches by name."""
    files = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        if path.is_dir():
            raise UsageError(
                f"{flag} {pattern} is a folder; name its files, as in '{path / '*.jsonl'}'"
            )
        names = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        matches = [Path(name) for name in sorted(names) if not Path(name).is_dir()]
        if not matches:
            raise UsageError(f"{flag} {pattern} matches no file")
        files += matches
    return tuple(files)


def read_batches(corpus: Corpus) -> Iterator[Batch]:
    finished = 0
    for path in corpus.files:
        try:
            with path.open("rb") as file, _open_records(corpus, path, file) as (format_, records):
                for group in _grouped(corpus, path, format_, records):
                    position = finished + (file.tell() if file.seekable() else 0)
                    yield Batch(path, format_, corpus.keys, group, position)
            finished += path.stat().st_size
        except Unreadable as problem:
            raise _located(path, "json", problem.line, problem) from None
        except READ_ERRORS as error:
            reason = getattr(error, "strerror", None) or f"it is damaged or truncated ({error})"
            raise UsageError(f"cannot read {path}: {reason}") from error


def _grouped(
    corpus: Corpus, path: Path, format_: Format, records: Iterator[Record]
) -> Iterator[list[Record]]:
    group: list[Record] = []
    characters = 0
    for number, content in records:
        values = content if isinstance(content, tuple) else (content,)
        size = sum(len(value) for value in values if isinstance(value, str))
        if size > corpus.max_document_size:
            advice = "split it" if corpus.structured else "split it, or raise --max-document-size"
            content = UsageError(
                f"the document is over the limit of {corpus.max_document_size} characters; {advice}"
            )
            if not corpus.skip_bad_lines:  # Now, before any more of it is read.
                raise _located(path, format_, number, content)
        group.append((number, content))
        characters += size
        if characters >= _BATCH_CHARACTERS or len(group) >= _BATCH_RECORDS:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _located(path: Path, format_: Format, number: int, problem: Exception) -> UsageError:
    unit = {"parquet": "row", "array": "item"}.get(format_, "line")
    return UsageError(f"{path}, {unit} {number}: {problem}")


@contextmanager
def _open_records(
    corpus: Corpus, path: Path, file: io.BufferedReader
) -> Iterator[tuple[Format, Iterator[Record]]]:
    named_parquet = path.suffix.lower() == ".parquet" or file.peek(5).startswith(b"PAR1\x15")
    if corpus.format == "parquet" or (corpus.format is None and named_parquet):
        yield "parquet", _parquet_records(path, file, corpus)
    else:
        with as_text(file) as text:
            if corpus.structured:
                yield _structured_records(path, text, corpus.max_document_size)
            else:
                yield _line_records(corpus, path, _lines(text, corpus.max_document_size))


def _structured_records(
    path: Path, text: io.TextIOWrapper, limit: int
) -> tuple[Format, Iterator[Record]]:
    buffer: Any = text.buffer
    first, *rest = buffer.peek(4096).decode(text.encoding, "ignore").strip().splitlines() or [""]
    _require_text(path, first)
    if first.startswith("[") and not rest:
        return "array", enumerate((value for _, value in json_values(text, limit)), 1)
    if first.startswith("[") or first.strip() == "{":
        return "json", json_values(text, limit)
    if first.startswith("{") or not first or _suffix(path) in _JSON_SUFFIXES:
        return "jsonl", (line for line in _lines(text, limit) if line[1].strip())
    return "csv", csv_rows(text, first, limit)


def _line_records(
    corpus: Corpus, path: Path, lines: Iterator[tuple[int, str]]
) -> tuple[Format, Iterator[Record]]:
    first = next((line for line in lines if line[1].strip()), None)
    if first is None:
        return "text", iter(())
    format_ = corpus.format or _guess_format(path, first[1])
    lines = itertools.chain([first], lines)
    if format_ == "jsonl":
        return format_, (line for line in lines if line[1].strip())
    if len(corpus.keys) > 1:
        raise UsageError(f"{path} is plain text, so it cannot fill several --json-keys")
    return format_, _text_records(lines, corpus)


def _suffix(path: Path) -> str:
    return Path(_COMPRESSION_SUFFIX.sub("", path.name.lower())).suffix


def _require_text(path: Path, first_line: str) -> None:
    if first_line.count("\0") > 1 + len(first_line) // 10:  # A stray one is still text.
        raise UsageError(
            f"{path} is not UTF-8 text; unpack it if it is an archive, or save it as UTF-8"
        )


def _guess_format(path: Path, first_line: str) -> Format:
    _require_text(path, first_line)
    suffix = _suffix(path)
    if suffix in _JSON_SUFFIXES or _JSON_START.match(first_line):
        return "jsonl"
    if suffix in _TEXT_SUFFIXES:
        return "text"
    raise UsageError(
        f"cannot tell the format of {path}; convert it to JSON Lines, or give --input-format text"
    )


def _lines(text: io.TextIOWrapper, limit: int) -> Iterator[tuple[int, str]]:
    """Numbered lines. One over the limit comes cut short, yet still over it."""
    room = limit + 2  # For a byte-order mark and the line's end.
    for number in itertools.count(1):
        line = text.readline(room)
        if not line:
            return
        # Files joined by `cat` have a byte-order mark where each of them starts.
        yield number, line.removeprefix("\ufeff").removesuffix("\n")
        while line and not line.endswith("\n"):
            line = text.readline(room)


def _text_records(lines: Iterator[tuple[int, str]], corpus: Corpus) -> Iterator[Record]:
    if corpus.text_document == "line":
        yield from ((number, (line,)) for number, line in lines if line.strip())
        return
    whole_file = corpus.text_document == "file"
    for wanted, group in itertools.groupby(lines, lambda line: whole_file or bool(line[1].strip())):
        if wanted:
            yield _joined(group, corpus.max_document_size)


def _joined(lines: Iterator[tuple[int, str]], limit: int) -> Record:
    first, line = next(lines)
    text = io.StringIO()
    size = text.write(line)
    for _, line in lines:
        size += text.write(f"\n{line}")
        if size > limit:
            return first, (text.getvalue(),)
    return first, (text.getvalue().rstrip("\n"),)


def _parquet_records(path: Path, file: io.BufferedReader, corpus: Corpus) -> Iterator[Record]:
    arrow = optional_package("pyarrow", f"reading {path}")
    parquet = optional_package("pyarrow.parquet", f"reading {path}")
    try:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        keys, columns = corpus.keys, table.schema_arrow.names
        if corpus.structured:  # With none of the keys, the first row's error names the columns.
            keys = tuple([name for name in columns if name.strip().lower() in keys] or columns)
        for key in keys:
            if key not in columns:
                raise UsageError(f"{path} has no column {_absent(key, columns)}")
        numbers = itertools.count(1)
        for rows in table.iter_batches(_PARQUET_ROWS, columns=list(keys), use_threads=False):
            for values in zip(*(rows[key].to_pylist() for key in keys), strict=True):
                if corpus.structured:
                    fields = zip(keys, map(_without_nulls, values), strict=True)
                    yield next(numbers), json.dumps(dict(fields), default=str)
                else:
                    yield next(numbers), tuple(map(_decoded, values))
    except arrow.ArrowException as error:
        raise UsageError(f"cannot read {path} as Parquet: {error}") from error


def _decoded(value: Any) -> Any:
    """Some writers do not mark their text columns as text."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _without_nulls(value: Any) -> Any:
    """Parquet gives every struct the keys of all its column's, with nulls for those it lacked."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else _decoded(value)


def _parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, strict=False)  # Raw tabs inside strings are unambiguous.
    except (ValueError, RecursionError) as error:
        if line.strip() != "{" and not line.lstrip().startswith("["):
            reason = re.sub(r"line 1 (column \d+).*", r"\1", str(error))
            raise UsageError(f"this is not valid JSON ({reason}): {line[:60]!r}") from None
        record = None
    if not isinstance(record, dict):
        raise UsageError(
            f"JSON Lines has one whole object on each line, not {line[:60]!r}; `jq -c '.[]'` "
            "converts an array, and `jq -c .` indented objects"
        )
    return record


def _absent(key: str, present: Sequence[str]) -> str:
    return f"{key!r}; choose among {list(present[:20])} with --json-keys"


def checked_text(key: str, value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UsageError(f"{key!r} must be a string, not {repr(value)[:60]}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        code = ord(value[error.start])
        # Python keeps a byte that it could not decode as one of these surrogates.
        if 0xDC80 <= code <= 0xDCFF:
            raise UsageError(f"byte 0x{code & 0xFF:02x} is not UTF-8; save it as UTF-8") from None
        raise UsageError(f"\\u{code:04x} is half of a surrogate pair, not a character") from None
    return value
