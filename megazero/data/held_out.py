"""Validation and test samples. `split` is "validation" or "test", for the notices."""

from collections.abc import Sequence

from megazero.config.data import DataConfig
from megazero.data.blend import BlendedSamples, normalized, shares, with_surplus
from megazero.data.indexer import Indexer
from megazero.data.samples import Order, Samples, SequentialSamples
from megazero.data.sources import Source


def blended(
    split: str, sources: Sequence[Source], size: int, seed: int, indexer: Indexer
) -> Samples | None:
    """Megatron's, for a run that reads `size` of them. A blend without weights may be shorter."""
    if size == 0:
        return None
    length = indexer.config.seq_length
    alone = len(sources) == 1 and sources[0].weight is None
    sources = [source for source in sources if _is_usable(split, source, alone, indexer)]
    if not sources:
        return None
    if alone:
        return indexer.packed(sources[0], Order(seed, size), length)
    if sources[0].weight is None:
        parts = [indexer.packed(source, Order(seed, None), length) for source in sources]
        lengths = [len(part) for part in parts]
        size = min(size, sum(lengths))
        return BlendedSamples(parts, indexer.blend(lengths, size), size)
    weights = [source.weight or 0 for source in sources]
    sizes = shares(weights, size)
    parts = [
        indexer.packed(source, Order(seed, with_surplus(share)), length)
        for source, share in zip(sources, sizes, strict=True)
    ]
    return BlendedSamples(
        parts, indexer.blend(normalized(weights).tolist(), sum(sizes)), sum(sizes)
    )


def apart(
    split: str, sources: Sequence[Source], size: int, seed: int, indexer: Indexer
) -> dict[str, Samples]:
    """By dataset: at least `size` samples of each."""
    return {
        source.documents.name: indexer.packed(source, Order(seed, size), indexer.config.seq_length)
        for source in sources
        if size and _is_usable(split, source, True, indexer)
    }


def whole(split: str, sources: Sequence[Source], indexer: Indexer) -> dict[str, Samples]:
    """By dataset: all of each, once."""
    sets: dict[str, Samples] = {}
    for source in sources:
        if shortage := source.shortage(split, 2):
            indexer.notices.append(f"{shortage}, so it is left out")
        else:
            length = indexer.config.seq_length
            sets[source.documents.name] = SequentialSamples(source.documents, source.part, length)
    return sets


def _is_usable(split: str, source: Source, alone: bool, indexer: Indexer) -> bool:
    config = indexer.config
    shortage = source.shortage(split, config.seq_length + 1)
    # Megatron repeats a short part until it fills samples. Do so where it was asked for.
    asked_for = config.blend is None or config.split != DataConfig.split
    if not shortage or (source.tokens and asked_for and (alone or source.weight is not None)):
        return True
    indexer.notices.append(f"{shortage}, so it is left out")
    return False
