"""Records of JSON arrays and CSV files, streamed: each as JSON text, with its place in the file."""

import csv
import json
import re
from collections.abc import Iterator
from typing import TextIO

from megazero.errors import UsageError

_CHUNK = 2**18  # Characters.
_BETWEEN_VALUES = re.compile(r"[\s,\[\]\ufeff]*")


class Unreadable(UsageError):
    """Nothing after this line can be read."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def json_values(text: TextIO, limit: int) -> Iterator[tuple[int, str]]:
    """The items of an array, or values one after another, each with the line that it starts on.

    The streaming parsers that we know of give no line numbers.
    """
    decode = json.JSONDecoder(strict=False).raw_decode
    buffer, start, line, depth = "", 0, 1, 0
    while True:
        gap = _BETWEEN_VALUES.match(buffer, start)
        assert gap is not None
        start, line = gap.end(), line + gap[0].count("\n")
        depth += gap[0].count("[") - gap[0].count("]")
        try:
            _, end = decode(buffer, start)
        except json.JSONDecodeError as error:
            held = len(buffer) - start
            if more := held <= limit and text.read(max(_CHUNK, held)):
                buffer, start = buffer[start:] + more, 0
                continue
            if held:
                place = line + buffer.count("\n", start, error.pos)
                raise Unreadable(place, f"this is not valid JSON ({error.msg})") from None
            if depth:
                raise Unreadable(line, "the array has no end: the file is truncated") from None
            return
        except (ValueError, RecursionError) as error:  # Python's limits on digits and depth.
            raise Unreadable(line, f"this cannot be read as JSON ({error})") from None
        yield line, buffer[start:end]
        start, line = end, line + buffer.count("\n", start, end)


def csv_rows(text: TextIO, header: str, limit: int) -> Iterator[tuple[int, str | UsageError]]:
    """`header` is a copy of the first line, which shows the separator."""
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    delimiter = max(",;\t", key=header.count)
    spaced = f"{delimiter} " in header
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    names: list[str] = []
    line = 1
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                pass
            elif not names:
                names = cells
            elif len(cells) < len(names) or any(cells[len(names) :]):
                counts = f"it has {len(cells)} cells, and the header {len(names)}"
                yield line, UsageError(f"{counts}: {repr(names)[:100]}")
            else:
                yield line, json.dumps(dict(zip(names, cells, strict=False)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise Unreadable(line, f"this is not valid CSV ({error}); check its quotes") from None
