"""Documents shuffled, joined and cut into samples, in exactly Megatron's order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from megazero.data.cache import IndexCache
from megazero.data.reading import FileArray, Integers

_CHUNK = 2**22  # Documents summed at a time, which bounds the 64-bit temporaries.


class Documents(Protocol):
    name: str
    fingerprint: str

    @property
    def lengths(self) -> FileArray | Integers: ...

    def count_tokens(self, documents: range) -> int: ...

    def read(self, document: int, start: int, count: int) -> Integers: ...


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        """At most `seq_length + 1` tokens: the inputs, and the last one's label."""


class Excerpt(NamedTuple):
    """The tokens that a sample takes from one document."""

    document: int
    start: int
    length: int


@dataclass(frozen=True)
class Order:
    """One of Megatron's shuffled orders of a dataset. It spans whole epochs."""

    seed: int
    wanted: int | None  # The minimum number of samples. None: one epoch.
    # From each of these positions on, the samples were shuffled again with that seed.
    reshuffles: tuple[tuple[int, int], ...] = ()

    def length(self, tokens: int, seq_length: int) -> int:
        """Its number of samples, for a dataset of `tokens` tokens."""
        epochs, _ = _plan_epochs(tokens, self.wanted, seq_length)
        return (epochs * tokens - 1) // seq_length


class PackedSamples:
    """The samples of the documents in `part`, in that `order`."""

    def __init__(
        self,
        documents: Documents,
        part: range,
        order: Order,
        seq_length: int,
        cache: IndexCache | None,
    ) -> None:
        self.documents, self._seq_length = documents, seq_length
        tokens = documents.count_tokens(part)
        epochs, split_at = _plan_epochs(tokens, order.wanted, seq_length)

        def build() -> list[Integers]:
            # The legacy generator, because its stream is Megatron's and is frozen for good.
            random = np.random.RandomState(order.seed % 2**32)
            numbers = np.tile(np.arange(part.start, part.stop, dtype=np.int32), epochs)
            _shuffle(numbers, None if split_at is None else (epochs - 1) * len(part), random)
            count = order.length(tokens, seq_length)
            shuffled = np.arange(count, dtype=_counting_type(count))
            _shuffle(shuffled, split_at, random)
            for position, seed in order.reshuffles:
                apart = None if split_at is None else max(0, split_at - position)
                _shuffle(shuffled[position:], apart, np.random.RandomState(seed % 2**32))
            starts = _sample_starts(documents.lengths, numbers, count, seq_length)
            return [numbers, *starts, shuffled]

        key = ("packed", documents.fingerprint, part, epochs, split_at, seq_length, order.seed)
        self._numbers, self._places, self._offsets, self._shuffled = (
            cache.get((*key, *order.reshuffles), build) if cache else build()
        )

    def __len__(self) -> int:
        return len(self._shuffled)

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        return _read(self.documents, self.excerpts(index))

    def excerpts(self, index: int) -> list[Excerpt]:
        number = self._shuffled[index]
        place, start = int(self._places[number]), int(self._offsets[number])
        return _cut(self.documents, self._numbers, place, start, self._seq_length + 1)


class SequentialSamples:
    """All of `part`, unshuffled. Each token but the first is a label once, so the last is short."""

    def __init__(self, documents: Documents, part: range, seq_length: int) -> None:
        self._documents, self._part, self._seq_length = documents, part, seq_length
        self._starts = np.zeros(len(part) + 1, np.int64)
        np.cumsum(documents.lengths[part.start : part.stop], dtype=np.int64, out=self._starts[1:])

    def __len__(self) -> int:
        return -(-(int(self._starts[-1]) - 1) // self._seq_length)

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        first = range(len(self))[index] * self._seq_length
        place = int(np.searchsorted(self._starts, first, side="right")) - 1
        count = min(self._seq_length + 1, int(self._starts[-1]) - first)
        start = first - int(self._starts[place])
        return _read(self._documents, _cut(self._documents, self._part, place, start, count))


def _cut(
    documents: Documents, numbers: FileArray | Integers | range, place: int, start: int, count: int
) -> list[Excerpt]:
    """`count` tokens, from token `start` of document `numbers[place]` on through the next ones."""
    excerpts = []
    while count:
        document = int(numbers[place])
        if length := min(int(documents.lengths[document]) - start, count):
            excerpts.append(Excerpt(document, start, length))
        count, place, start = count - length, place + 1, 0
    return excerpts


def _read(documents: Documents, excerpts: Sequence[Excerpt]) -> NDArray[np.int64]:
    return np.concatenate([documents.read(*excerpt) for excerpt in excerpts], dtype=np.int64)


def _plan_epochs(tokens: int, wanted: int | None, seq_length: int) -> tuple[int, int | None]:
    """The epochs needed, and the first sample of the last one if it is shuffled on its own.

    Megatron keeps it apart when under 80% of it is used, so that the earlier ones are seen whole.
    """
    if wanted is None or wanted * seq_length < tokens:
        return 1, None
    epochs = wanted * seq_length // tokens + 1
    before_last = ((epochs - 1) * tokens - 1) // seq_length
    apart = wanted - before_last < int(0.8 * ((tokens - 1) // seq_length))
    return epochs, before_last if apart else None


def _counting_type(count: int) -> type[np.integer[Any]]:
    return np.uint32 if count < 2**32 else np.int64


def _shuffle(array: Integers, split_at: int | None, random: np.random.RandomState) -> None:
    for piece in [array] if split_at is None else np.split(array, [split_at]):
        random.shuffle(piece)


def _sample_starts(
    lengths: FileArray | Integers, order: Integers, count: int, seq_length: int
) -> tuple[Integers, Integers]:
    """For each sample, the place in `order` of its first document, and the offset in that."""
    places = np.empty(count, _counting_type(len(order)))
    offsets = np.empty(count, np.int32)
    lengths = np.array(lengths)  # An aligned copy in memory, for the scattered reads.
    done = passed = 0
    for first in range(0, len(order), _CHUNK):
        sizes = lengths[order[first : first + _CHUNK]]
        ends = passed + sizes.cumsum(dtype=np.int64)
        passed = int(ends[-1])
        stop = min(count, -(-passed // seq_length))
        starts = np.arange(done, stop, dtype=np.int64) * seq_length
        inside = np.searchsorted(ends, starts, side="right")
        places[done:stop] = first + inside
        offsets[done:stop] = starts - ends[inside] + sizes[inside]
        done = stop
    return places, offsets
