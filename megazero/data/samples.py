"""Documents shuffled, joined and cut into samples, in exactly Megatron's order."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from megazero.data.cache import IndexCache
from megazero.data.indexed import Integers

_CHUNK = 2**22  # Documents summed at a time, which bounds the 64-bit temporaries.


class Documents(Protocol):
    name: str
    lengths: Integers
    fingerprint: str

    def read(self, document: int, start: int, count: int) -> Integers: ...


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        """`seq_length + 1` tokens: the inputs, and the last one's label."""


class PackedSamples:
    """At least `wanted` samples from the documents in `part`, or one epoch if that is None."""

    def __init__(
        self,
        documents: Documents,
        part: range,
        *,
        wanted: int | None,
        seq_length: int,
        seed: int,
        cache: IndexCache | None,
    ) -> None:
        self._documents, self._seq_length = documents, seq_length
        tokens = count_tokens(documents, part)
        epochs, split_at = _plan_epochs(tokens, wanted, seq_length)

        def build() -> list[Integers]:
            # The legacy generator, because its stream is Megatron's and is frozen for good.
            random = np.random.RandomState(seed % 2**32)
            order = np.tile(np.arange(part.start, part.stop, dtype=np.int32), epochs)
            _shuffle(order, None if split_at is None else (epochs - 1) * len(part), random)
            count = (epochs * tokens - 1) // seq_length
            shuffled = np.arange(count, dtype=_counting_type(count))
            _shuffle(shuffled, split_at, random)
            return [order, *_sample_starts(documents.lengths, order, count, seq_length), shuffled]

        key = ("packed", documents.fingerprint, part, epochs, split_at, seq_length, seed)
        self._order, self._places, self._offsets, self._shuffled = (
            cache.get(key, build) if cache else build()
        )

    def __len__(self) -> int:
        return len(self._shuffled)

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        number = self._shuffled[index]
        place, start = int(self._places[number]), int(self._offsets[number])
        sample = np.empty(self._seq_length + 1, np.int64)
        filled = 0
        while filled < len(sample):
            document = int(self._order[place])
            count = min(int(self._documents.lengths[document]) - start, len(sample) - filled)
            sample[filled : filled + count] = self._documents.read(document, start, count)
            filled, place, start = filled + count, place + 1, 0
        return sample


def count_tokens(documents: Documents, part: range) -> int:
    return int(documents.lengths[part.start : part.stop].sum(dtype=np.int64))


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
    lengths: Integers, order: Integers, count: int, seq_length: int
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
