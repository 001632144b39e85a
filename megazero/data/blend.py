"""Several datasets interleaved by weight, in exactly Megatron's order.

Position i draws from the dataset that is furthest behind, by weight * max(i, 1) - drawn. That is
a serial rule, too slow in Python for a billion positions. So only the counts at the start of each
block are kept, and a block is replayed when it is read. To find those counts, all blocks run side
by side from guesses, and any whose start differs from its predecessor's end runs again. Wrong
guesses die out within a few draws, and the first block is exact, so the result always is.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megazero.data.cache import IndexCache
from megazero.data.reading import Integers
from megazero.data.samples import Samples

_BLOCK = 1024
_WARM_UP = 64  # Draws that a guess is given to become right before its block starts.
_CELLS = 2**15  # Counts that advance together: few enough for the processor's cache.

Floats = NDArray[np.float64]


class BlendOrder:
    """Which dataset each of `size` positions draws from. A longer one starts the same."""

    def __init__(self, weights: Sequence[float], size: int, cache: IndexCache | None) -> None:
        self._size, self._weights = size, normalized(weights)

        def build() -> list[Integers]:
            return [_block_starts(self._weights, size).astype(np.int64).ravel()]

        if len(weights) > 1:
            key = ("blend", self._weights.tolist(), size, _BLOCK)
            (self._starts,) = cache.get(key, build) if cache else build()
        self._replayed: tuple[int, list[tuple[int, int]]] = (-1, [])

    def __len__(self) -> int:
        return self._size

    def locate(self, index: int) -> tuple[int, int]:
        """The dataset that a position draws from, and how many it drew from it before."""
        if len(self._weights) == 1:
            return 0, range(self._size)[index]
        block, step = divmod(range(self._size)[index], _BLOCK)
        replayed = self._replayed  # One read, in case another thread replaces it.
        if replayed[0] != block:
            replayed = self._replayed = (block, self._replay(block))
        return replayed[1][step]

    def counts(self, stop: int) -> list[int]:
        """How many the positions before `stop` draw from each dataset."""
        if len(self._weights) == 1 or stop == 0:
            return [stop] * len(self._weights)
        block, last = divmod(range(self._size)[stop - 1], _BLOCK)
        counts = self._counts_before(block).tolist()
        for part, _ in self._replay(block)[: last + 1]:
            counts[part] += 1
        return counts

    def _counts_before(self, block: int) -> Integers:
        return self._starts[block * len(self._weights) : (block + 1) * len(self._weights)]

    def _replay(self, block: int) -> list[tuple[int, int]]:
        drawn = self._counts_before(block).astype(np.float64)
        draws = []
        for position in range(block * _BLOCK, (block + 1) * _BLOCK):
            part = int((self._weights * max(position, 1) - drawn).argmax())
            draws.append((part, int(drawn[part])))
            drawn[part] += 1
        return draws


class BlendedSamples:
    def __init__(self, parts: Sequence[Samples], order: BlendOrder, size: int) -> None:
        self._parts, self._order, self._size = parts, order, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        part, number = self._order.locate(index)
        # Rounding can ask a dataset for a sample or two more than it has.
        return self._parts[part][number % len(self._parts[part])]


def shares(weights: Sequence[float], size: int) -> list[int]:
    """Megatron's size for each dataset's share of a blend."""
    return [math.ceil(size * weight) for weight in normalized(weights).tolist()]


def with_surplus(share: int) -> int:
    """Megatron builds each dataset of a blend a little larger than its share."""
    return math.ceil(share * (1 + 0.005))


def normalized(weights: Sequence[float]) -> Floats:
    array = np.array(weights, np.float64)
    return array / array.sum()


def _block_starts(weights: Floats, size: int) -> Floats:
    """[block, dataset]: how many samples were drawn before the block."""
    firsts = np.arange(0, size, _BLOCK, dtype=np.float64)
    starts = np.zeros((len(firsts), len(weights)))
    early = firsts[1:] - _WARM_UP
    starts[1:] = _advance(weights, _guess(weights, early), early, _WARM_UP)
    stale = np.arange(len(firsts) - 1)
    while len(stale):
        ends = _advance(weights, starts[stale], firsts[stale], _BLOCK)
        wrong = (ends != starts[stale + 1]).any(axis=1)
        starts[stale + 1] = ends
        stale = stale[wrong] + 1
        stale = stale[stale < len(firsts) - 1]
    return starts


def _guess(weights: Floats, positions: Floats) -> Floats:
    """Round the exact shares, by largest remainder, to counts that add up to each position."""
    shares = positions[:, None] * weights
    drawn = np.floor(shares)
    standing = (drawn - shares).argsort(axis=1).argsort(axis=1)
    return drawn + (standing < (positions - drawn.sum(axis=1))[:, None])


def _advance(weights: Floats, drawn: Floats, positions: Floats, steps: int) -> Floats:
    """Make `steps` draws in every row of `drawn`, in place, each from its own position."""
    rows = max(1, _CELLS // len(weights))
    for first in range(0, len(drawn), rows):
        counts, position = drawn[first : first + rows], positions[first : first + rows, None]
        cells, row_starts = counts.reshape(-1), np.arange(len(counts)) * len(weights)
        behind = np.empty_like(counts)
        for step in range(steps):
            np.multiply(np.maximum(position + step, 1), weights, out=behind)
            behind -= counts
            cells[row_starts + behind.argmax(axis=1)] += 1
    return drawn
