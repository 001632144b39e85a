"""Sliding-window attention as Megatron's flags spell it."""

import ast
import re
from collections.abc import Sequence

from megazero.config.values import COUNT, Kind

_MOST_LAYERS = 10_000
_LONGEST_PATTERN = 3 * _MOST_LAYERS + 2  # In characters.


def _window_size(raw: object) -> str:
    text = ",".join(map(str, raw)) if isinstance(raw, list | tuple) else str(raw)
    left, right = re.findall(r"[^\s,()\[\]]+", text)
    if COUNT.convert(right):
        raise ValueError(raw)
    return f"{COUNT.convert(left)},0"


def _skip_frequency(raw: object) -> str:
    text = ",".join(map(str, raw)).join("[]") if isinstance(raw, list | tuple) else str(raw)
    pattern = window_pattern(text)
    return text.strip() if text.strip().isdecimal() else spelled_pattern(pattern)


WINDOW_SIZE = Kind("LEFT,0", "the earlier tokens seen, then 0, as in 4095,0", _window_size)
SKIP_FREQUENCY = Kind(
    "N_OR_LIST",
    f"a number from 1 to {_MOST_LAYERS:,}, or a list of 0 and 1 such as [1,1,0]*4",
    _skip_frequency,
)


def window_pattern(text: str) -> tuple[bool, ...]:
    """From N, for a full layer in every N, or from a sum of repeated lists. True is windowed."""

    def value(node: ast.expr) -> int | list[int]:
        match node:
            case ast.Constant(int(number)) if 0 <= number <= _MOST_LAYERS:
                return number
            case ast.List(nodes):
                entries = [value(each) for each in nodes]
                if all(entry in (0, 1) for entry in entries):
                    return [int(entry == 1) for entry in entries]
            case ast.BinOp(left, operator, right):
                match value(left), operator, value(right):
                    case list(first), ast.Add(), list(second):
                        return first + second
                    case (list(items), ast.Mult(), int(n)) | (int(n), ast.Mult(), list(items)):
                        if len(items) * n <= _MOST_LAYERS:
                            return items * n
        raise ValueError(text)

    try:
        found = len(text) <= _LONGEST_PATTERN and value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(text) from None
    if not found or (isinstance(found, list) and len(found) > _MOST_LAYERS):
        raise ValueError(text)
    return tuple(map(bool, found if isinstance(found, list) else [1] * (found - 1) + [0]))


def spelled_pattern(pattern: Sequence[bool]) -> str:
    return ",".join(str(int(windowed)) for windowed in pattern).join("[]")


def shortest_period(layers: Sequence[bool]) -> tuple[bool, ...]:
    """The shortest pattern that gives `layers` when it is repeated."""
    layers = tuple(layers)
    return next(layers[:n] for n in range(1, len(layers) + 1) if layers[n:] == layers[:-n])
