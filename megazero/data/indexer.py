"""Builds the indices of a run's samples, and decides which are worth a file in the cache."""

from collections.abc import Sequence
from pathlib import Path

from megazero.config.data import DataConfig
from megazero.data.blend import BlendOrder
from megazero.data.cache import IndexCache
from megazero.data.samples import Order, PackedSamples
from megazero.data.sources import Source, Sources

_WORTH_CACHING = 2**20  # Documents and samples. A smaller index takes a few milliseconds.


class Indexer:
    """Every rank has one, and all get the same indices."""

    def __init__(self, config: DataConfig, sources: Sources) -> None:
        self.config = config
        # Without --data-cache-path, the index of a blend is kept with the first dataset.
        self._beside = next((source.documents.name for split in sources for source in split), "")
        self.notices: list[str] = []  # For one rank to print.
        self._blends: dict[tuple[float, ...], BlendOrder] = {}

    def packed(self, source: Source, order: Order, seq_length: int) -> PackedSamples:
        cache = self._cache(source.documents.name, len(source.part) + (order.wanted or 0))
        return PackedSamples(source.documents, source.part, order, seq_length, cache)

    def blend(self, weights: Sequence[float], size: int) -> BlendOrder:
        """Of at least `size` positions. Planning a mix and reading it share one."""
        key = tuple(weights)
        if key not in self._blends or len(self._blends[key]) < size:
            self._blends[key] = BlendOrder(weights, size, self._cache(self._beside, size))
        return self._blends[key]

    def _cache(self, prefix: str, entries: int) -> IndexCache | None:
        if self.config.cache_path:
            return IndexCache(Path(self.config.cache_path), self.notices)
        if self.config.mock or entries < _WORTH_CACHING:
            return None
        return IndexCache(Path(prefix, "cache"), self.notices)  # As Megatron does.
