"""Reads the training samples that a mix describes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megazero.data.indexer import Indexer
from megazero.data.mix import Mix
from megazero.data.samples import PackedSamples
from megazero.data.sources import Source


class DatasetUse(NamedTuple):
    name: str
    tokens: int
    weight: float  # Its share of the mix.
    epochs: float  # By the end of the run, under every mix so far.


class MixedSamples:
    """Numbered by the run's consumed samples. Only the orders that `samples` touch are built."""

    def __init__(
        self, mix: Mix, sources: Mapping[str, Source], samples: range, indexer: Indexer
    ) -> None:
        """`sources` are by the streams' keys."""
        self._first, self._streams, self._stop = mix.first, mix.drawing, samples.stop
        self._blend = mix.blend(samples.stop, indexer)
        self._before = self._blend.counts(samples.start - mix.first)
        self._drawn = self._blend.counts(samples.stop - mix.first)
        self._orders: dict[tuple[int, int], PackedSamples] = {}
        for part, stream in enumerate(self._streams):
            if self._drawn[part] > self._before[part]:
                first, _ = stream.locate(stream.position + self._before[part])
                last, _ = stream.locate(stream.position + self._drawn[part] - 1)
                for number in range(first, last + 1):
                    self._orders[part, number] = indexer.packed(
                        sources[stream.key], stream.orders[number], stream.seq_length
                    )

    def __len__(self) -> int:
        return self._stop

    def __getitem__(self, number: int) -> NDArray[np.int64]:
        samples, index = self.locate(number)
        return samples[index]

    def locate(self, number: int) -> tuple[PackedSamples, int]:
        part, drawn = self._blend.locate(number - self._first)
        stream = self._streams[part]
        order, index = stream.locate(stream.position + drawn)
        return self._orders[part, order], index

    @property
    def uses(self) -> list[DatasetUse]:
        total = sum(stream.weight for stream in self._streams)
        return [
            DatasetUse(s.name, s.tokens, s.weight / total, s.tokens_read(drawn) / s.tokens)
            for s, drawn in zip(self._streams, self._drawn, strict=True)
        ]
