"""The mix of a checkpoint that stores none. Its run read Megatron's order for its settings."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from megazero.config.data import Blend, DataConfig
from megazero.config.run import RunConfig
from megazero.data.blend import shares
from megazero.data.indexed import IndexedDocuments
from megazero.data.indexer import Indexer
from megazero.data.mix import Mix, plan_mix
from megazero.data.reading import Integers
from megazero.data.samples import Documents
from megazero.data.sources import Source, Sources, open_sources
from megazero.errors import UsageError

_BLENDS = ("blend", "train_blend", "valid_blend", "test_blend")


def reconstructed_mix(
    record: dict[str, Any], config: RunConfig, eod: int | None, notices: list[str]
) -> Mix | None:
    training = record["config"]["training"]
    data = _data_config(record["config"]["data"], config.data)
    sources = _former_sources(data, record["digests"]["data"], config, eod, notices)
    missing = [source.documents.name for source in sources if _is_missing(source)]
    if missing and sources[0].weight is None:  # The draws followed lengths that are now unknown.
        if len(missing) < len(sources):
            notices.append(
                f"the checkpoint's place in each dataset depends on {missing[0]}, which cannot be "
                "read, so each starts a new epoch"
            )
        return None
    size, former = training["samples"], Indexer(data, Sources(sources, [], []))
    mix = plan_mix(None, sources, range(size), training["seed"], former)
    if sources[0].weight is not None:
        size = sum(shares([source.weight or 0 for source in sources], size))
    elif len(sources) == 1:
        size = mix.streams[0].lengths[0]
    # Such a run could count on past the end of its samples, without reading any.
    return replace(mix, first=max(0, record["progress"]["consumed_samples"] - size))


def _data_config(stored: dict[str, Any], present: DataConfig) -> DataConfig:
    blends: dict[str, Any] = {name: stored[name] and Blend(**stored[name]) for name in _BLENDS}
    split, seq_length = tuple(stored["split"]), stored["seq_length"]
    return replace(present, mock=stored["mock"], split=split, seq_length=seq_length, **blends)


def _former_sources(
    former: DataConfig, fingerprint: str, config: RunConfig, eod: int | None, notices: list[str]
) -> list[Source]:
    """Under the present paths, if those hold the same data, or else under the stored ones."""
    moved = {
        name: replace(old, prefixes=new.prefixes)
        for name in _BLENDS
        if (old := getattr(former, name))
        and (new := getattr(config.data, name))
        and len(old.prefixes) == len(new.prefixes)
    }
    vocab_size, present = config.model.vocab_size, None
    with suppress(UsageError):
        sources = open_sources(replace(former, **moved), vocab_size, eod)
        if sources.fingerprint == fingerprint:
            return sources.train
    with suppress(UsageError):  # Held-out data that is gone must not hide the training data.
        training_only = replace(replace(former, **moved), valid_blend=None, test_blend=None)
        present = open_sources(training_only, vocab_size, eod).train
    stored = open_sources(former, vocab_size, eod, _open_if_there).train
    # The fingerprint covers the validation data too, so it cannot vouch for training data alone.
    if present and all(map(_is_missing, stored)):
        notices.append(
            f"the checkpoint's {stored[0].documents.name} is gone, so the training data given is "
            "taken to be the same under a new path, and goes on from the checkpoint's place"
        )
        return present
    return stored


class _MissingDocuments:
    """Holds a dataset's place in a blend, in which only its weight matters to the others."""

    lengths: Integers = np.full(1000, 2**30)

    def __init__(self, prefix: str) -> None:
        self.name, self.fingerprint = prefix, "missing"

    def count_tokens(self, documents: range) -> int:
        return len(documents) * 2**30

    def read(self, document: int, start: int, count: int) -> Integers:
        raise UsageError(f"{self.name} cannot be read")


def _open_if_there(prefix: str, vocab_size: int) -> Documents:
    try:
        return IndexedDocuments(prefix, vocab_size)
    except UsageError:
        return _MissingDocuments(prefix)


def _is_missing(source: Source) -> bool:
    return isinstance(source.documents, _MissingDocuments)
