"""The kinds of value that a setting takes, read alike from words and from files."""

import difflib
import math
import os
import re
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from megazero.errors import UsageError

MAX_PROBLEMS = 20  # A file with so many is read no further: each suggestion is a search.
_LARGEST_INTEGER = 2**63 - 1
_LONGEST_PATH = 4096  # Linux's PATH_MAX.
_MOST_WORDS = 2**16  # Megatron's largest blend, with its weights.
_LONGEST_NAME = 100
_LONGEST_MESSAGE = 1000

_NUMBER = re.compile(r"[+-]?(\d++(_\d++)*+\.?\d*+|\.\d++)(e[+-]?\d{1,3})?", re.I | re.ASCII)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})", re.ASCII)
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


class _OverLimit(ValueError):
    """A value of the right kind is too large. The text is what it must be instead."""


@dataclass(frozen=True)
class Kind:
    metavar: str
    expected: str
    convert: Callable[[Any], Any]  # Raises ValueError for anything but the expected.
    many: bool = False  # Takes several words of a command line.

    def read(self, raw: object) -> Any:
        """The value, or a ValueError whose text follows the setting's name in a message."""
        try:
            return self.convert(raw)
        except ValueError as error:
            expected = error if isinstance(error, _OverLimit) else self.expected
            raise ValueError(f"must be {expected}, not {reprlib.repr(raw)}") from None


def decimal(raw: object) -> Decimal:
    text = str(raw).strip()
    if not _NUMBER.fullmatch(text):
        raise ValueError(text)
    return Decimal(text)


def integer(minimum: int = 0, maximum: int | None = None) -> Kind:
    def convert(raw: object) -> int:
        value = decimal(raw)
        if maximum is None and value > _LARGEST_INTEGER:
            raise _OverLimit(f"at most {_LARGEST_INTEGER:,}")
        if not minimum <= value <= (maximum or value) or value != int(value):
            raise ValueError(value)
        return int(value)

    bounds = f"from {minimum} to {maximum}" if maximum else f"of at least {minimum}"
    return Kind("N", f"a whole number {bounds}", convert)


def number(expected: str, allowed: Callable[[float], bool]) -> Kind:
    def convert(raw: object) -> float:
        value = float(decimal(raw))
        if not math.isfinite(value) or not allowed(value):
            raise ValueError(value)
        return value

    return Kind("X", expected, convert)


def at_most(limit: float, kind: Kind) -> Kind:
    """A kind of number with a limit, which only a value above it is told of."""
    shown = f"{limit:,}" if isinstance(limit, int) else f"{limit:g}"

    def convert(raw: object) -> Any:
        if decimal(raw) > Decimal(str(limit)):
            raise _OverLimit(f"at most {shown}")
        return kind.convert(raw)

    return replace(kind, convert=convert)


def choice(*options: str) -> Kind:
    """One of `options`, in any case and with dashes or underscores."""

    def fold(word: object) -> str:
        return str(word).strip().lower().replace("_", "-")

    by_spelling = {fold(option): option for option in options}

    def convert(raw: object) -> str:
        if fold(raw) not in by_spelling:
            raise ValueError(raw)
        return by_spelling[fold(raw)]

    return Kind("{" + ",".join(options) + "}", listing(options, "or"), convert)


def text(metavar: str) -> Kind:
    return Kind(metavar, "one non-empty piece of text", _text)


def path(metavar: str) -> Kind:
    return Kind(metavar, "one name or path", lambda raw: _path(_text(raw)))


def or_empty(kind: Kind) -> Kind:
    """Empty text is no value, as a script's unset variable gives."""
    return replace(kind, convert=lambda raw: None if raw == "" else kind.convert(raw))


def words(
    metavar: str, *, longest: int = 2**22, whole: Callable[[str], bool] = lambda _: False
) -> Kind:
    """A list, or one string, which is cut at its spaces unless it makes sense `whole`.

    `longest` is in characters, of all words together.
    """

    def convert(raw: object) -> list[str]:
        if not isinstance(raw, list | tuple):
            stated = _text(raw)
            raw = [raw] if len(stated) < _LONGEST_PATH and whole(expand(stated)) else stated.split()
        if not raw:
            raise ValueError(raw)
        if len(raw) > _MOST_WORDS:
            raise _OverLimit(f"at most {_MOST_WORDS:,} values")
        items, length, homeless = [], 0, False
        for item in map(_text, raw):
            items.append(item if homeless or len(item) >= _LONGEST_PATH else expand(item))
            # The search for an unknown user is slow, and the first such path ends the run.
            homeless |= items[-1].startswith("~")
            length += len(items[-1])
            if length > longest:
                raise _OverLimit(f"at most {longest:,} characters")
        return items

    return Kind(metavar, "one value or a flat list of values", convert, many=True)


def several(kind: Kind) -> Kind:
    """One value of `kind` or more, as a list."""

    def convert(raw: object) -> list[Any]:
        return [kind.convert(word) for word in words("").convert(raw)]

    return replace(kind, convert=convert, many=True)


def _text(raw: object) -> str:
    if isinstance(raw, bool) or not isinstance(raw, str | int | float | os.PathLike):
        raise ValueError(raw)
    if not str(raw).strip() or "\0" in str(raw):
        raise ValueError(raw)
    return str(raw).strip()


def _path(name: str) -> str:
    if len(name) >= _LONGEST_PATH:
        raise _OverLimit(f"shorter than {_LONGEST_PATH:,} characters")
    return expand(name)


def expand(name: str) -> str:
    """`~` and variables that are set, as no shell has seen a file's values."""
    # os.path.expandvars takes quadratic time. Path() would drop a "./", which a hub name lacks.
    name = _VARIABLE.sub(lambda found: os.environ.get(found[1] or found[2], found[0]), name)
    return os.path.expanduser(name)  # noqa: PTH111


def _boolean(raw: object) -> bool:
    word = str(raw).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(raw)
    return word in _TRUE


SWITCH = Kind("", "true or false", _boolean)
COUNT = integer(0)
SIZE = integer(1)
POSITIVE = number("a number above 0", lambda value: value > 0)
NON_NEGATIVE = number("a number of at least 0", lambda value: value >= 0)
PROBABILITY = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
ANYTHING = Kind("", "anything", lambda raw: raw, many=True)


def listing(items: Iterable[object], conjunction: str) -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def suggestion(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """The end of a message about the unknown `word`: its likeliest meaning, if it has one."""
    if len(word) > _LONGEST_NAME:
        return ""
    names = list(known)
    close = difflib.get_close_matches(word, names, n=1, cutoff=0.75)
    close = close or sorted((name for name in names if name.startswith(word)), key=len)
    return f"; did you mean {spell(close[0])}?" if close and word else ""


def shortened(message: str) -> str:
    """Without its middle, if a value in it has made it too long to read."""
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"


def refusal(problems: Iterable[str]) -> UsageError:
    """One error for all of `problems`."""
    distinct = list(dict.fromkeys(map(shortened, problems)))
    if len(distinct) == 1:
        return UsageError(distinct[0])
    return UsageError("\n  - ".join([f"{len(distinct)} problems with the settings:", *distinct]))
