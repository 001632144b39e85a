"""Which tokens a rank holds, and which it needs of the others. Arithmetic alone."""

import functools
from collections.abc import Iterable
from typing import NamedTuple


def own_chunks(rank: int, size: int, own_length: int) -> tuple[range, range]:
    """The places in the sample of a rank's tokens, in the order in which it holds them."""
    chunk, mirrored = own_length // 2, 2 * size - 1 - rank
    return range(rank * chunk, (rank + 1) * chunk), range(mirrored * chunk, (mirrored + 1) * chunk)


def reach(chunk: range, window: int | None) -> range:
    """The keys that a chunk's queries may see."""
    return range(max(0, chunk.start - window + 1) if window else 0, chunk.stop)


class Piece(NamedTuple):
    """Consecutive tokens that one rank sends to another."""

    place: int  # Of the first, in the sample.
    row: int  # Of the first, among the sender's own.
    length: int


@functools.cache
def pieces(sender: int, receiver: int, size: int, own_length: int, window: int) -> list[Piece]:
    """The sender's tokens that the receiver's windows reach."""
    early, late = (reach(chunk, window) for chunk in own_chunks(receiver, size, own_length))
    joined = late.start <= early.stop
    wanted: Iterable[range] = [range(early.start, late.stop)] if joined else (early, late)
    found = []
    for number, chunk in enumerate(own_chunks(sender, size, own_length)):
        for span in wanted:
            if common := range(max(span.start, chunk.start), min(span.stop, chunk.stop)):
                row = number * len(chunk) + common.start - chunk.start
                found.append(Piece(common.start, row, len(common)))
    return found
