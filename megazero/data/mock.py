"""Megatron's `--mock-data`: documents that count up from 1, then end."""

import numpy as np

from megazero.data.reading import Integers


class MockDocuments:
    name = "the mock data"

    def __init__(self, vocab_size: int, eod: int | None) -> None:
        self._vocab_size = vocab_size
        self._eod = vocab_size - 1 if eod is None else eod
        self.lengths: Integers = np.random.default_rng(0).integers(1, 4096, 100_000, np.int32)
        self.fingerprint = f"mock-{vocab_size}-{self._eod}"

    def count_tokens(self, documents: range) -> int:
        return int(self.lengths[documents.start : documents.stop].sum(dtype=np.int64))

    def read(self, document: int, start: int, count: int) -> Integers:
        tokens = np.arange(start + 1, start + count + 1) % self._vocab_size
        if count and start + count == self.lengths[document]:
            tokens[-1] = self._eod
        return tokens
