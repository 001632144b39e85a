"""The training, validation and test samples that a run's data settings describe."""

import hashlib
import itertools
import math
import resource
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megazero.config.data import Blend, DataConfig
from megazero.data.blend import BlendedSamples, normalized
from megazero.data.cache import IndexCache
from megazero.data.indexed import IndexedDocuments, read_header
from megazero.data.mock import MockDocuments
from megazero.data.samples import Documents, PackedSamples, Samples, count_tokens
from megazero.errors import UsageError

_NAMES = ("training", "validation", "test")
_SURPLUS = 1 + 0.005  # Megatron builds each dataset of a blend this much larger than its share.
_WORTH_CACHING = 2**20  # Documents and samples. A smaller index takes a few milliseconds.


class SplitSizes(NamedTuple):
    """How many samples the run will read."""

    train: int
    valid: int
    test: int


@dataclass(frozen=True)
class Splits:
    train: Samples | None
    valid: Samples | None
    test: Samples | None
    fingerprint: str  # Of the datasets' contents, weights and split, not of their paths.
    notices: tuple[str, ...] = ()  # What the user should hear, from one rank.


@dataclass(frozen=True)
class _Source:
    """One dataset's contribution to one split."""

    documents: Documents
    part: range
    weight: float | None


def check_sources(config: DataConfig) -> None:
    """Refuse missing, truncated and mismatched files, all in one message."""
    problems = []
    for prefix in _prefixes(config):
        try:
            read_header(prefix)
        except UsageError as error:
            problems.append(str(error))
    if len(problems) > 10:
        problems[10:] = [f"and {len(problems) - 10} more datasets cannot be read"]
    if problems:
        raise UsageError("\n".join(problems))


def build_splits(
    config: DataConfig, sizes: SplitSizes, *, seed: int, vocab_size: int, eod: int | None
) -> Splits:
    """Every rank calls this on its own, and gets the same samples."""
    if eod is None:
        _refuse_end_token_settings(config)
    sources = _sources(config, vocab_size, eod)
    builder = _Builder(config, seed)
    train, valid, test = map(builder.split, _NAMES, sources, sizes)
    contents = [[(s.documents.fingerprint, s.part, s.weight) for s in split] for split in sources]
    fingerprint = hashlib.sha256(repr(contents).encode()).hexdigest()[:32]
    return Splits(train, valid, test, fingerprint, tuple(dict.fromkeys(builder.notices)))


def _refuse_end_token_settings(config: DataConfig) -> None:
    for setting in ("eod_mask_loss", "reset_position_ids", "reset_attention_mask"):
        if getattr(config, setting):
            raise UsageError(
                f"--{setting.replace('_', '-')} needs a tokenizer that has an end token; "
                "give --tokenizer-type and its files"
            )


def _blends(config: DataConfig) -> tuple[Blend | None, ...]:
    if config.blend:
        return (config.blend,) * 3
    return config.train_blend, config.valid_blend, config.test_blend


def _prefixes(config: DataConfig) -> list[str]:
    blends = [] if config.mock else [blend for blend in _blends(config) if blend]
    return list(dict.fromkeys(prefix for blend in blends for prefix in blend.prefixes))


def _sources(config: DataConfig, vocab_size: int, eod: int | None) -> list[list[_Source]]:
    if config.mock:  # Megatron cuts it in thirds, whatever --split says.
        mock = MockDocuments(vocab_size, eod)
        return [[_Source(mock, _cut(mock, (1, 1, 1))[split], None)] for split in range(3)]
    prefixes = _prefixes(config)
    _allow_open_files(5 * len(prefixes))  # Two files each, and a cached index for each split.
    opened = {prefix: IndexedDocuments(prefix, vocab_size) for prefix in prefixes}
    sources: list[list[_Source]] = [[], [], []]
    for split, blend in enumerate(_blends(config)):
        if blend is None or (config.blend and not config.split[split]):
            continue
        for number, prefix in enumerate(blend.prefixes):
            documents = opened[prefix]
            whole = range(len(documents.lengths))
            part = _cut(documents, config.split)[split] if config.blend else whole
            # Megatron reads the weight of a lone dataset only under --data-path.
            weighted = blend.weights and (config.blend or len(blend.prefixes) > 1)
            weight = float(blend.weights[number]) if blend.weights and weighted else None
            if weight != 0:
                sources[split].append(_Source(documents, part, weight))
    return sources


def _cut(documents: Documents, split: Sequence[float]) -> list[range]:
    fractions = itertools.accumulate(normalized(split).tolist(), initial=0.0)
    edges = [round(fraction * len(documents.lengths)) for fraction in fractions]
    return [range(*pair) for pair in itertools.pairwise(edges)]


def _allow_open_files(count: int) -> None:
    """Blends of hundreds of datasets pass the usual soft limit of 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 2 * count:
        with suppress(ValueError, OSError):
            wanted = soft + count
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
            )


class _Builder:
    def __init__(self, config: DataConfig, seed: int) -> None:
        self._config, self._seed = config, seed
        self.notices: list[str] = []

    def split(self, name: str, sources: list[_Source], size: int) -> Samples | None:
        if size == 0:
            return None
        training = name == _NAMES[0]
        if training and not sources:
            raise UsageError(
                "there is no training data; give --train-data-path, or --data-path and a --split "
                "whose first number is above 0"
            )
        alone = len(sources) == 1 and sources[0].weight is None
        sources = [source for source in sources if self._is_usable(name, source, alone)]
        if not sources:
            return None
        if alone:
            return self._packed(sources[0], size)
        if sources[0].weight is not None:
            return self._by_weight(sources, size)
        samples = self._by_length(sources, size)
        if training and len(samples) < size:
            raise UsageError(
                f"the run needs {size} training samples and its datasets hold {len(samples)}: a "
                "blend without weights is read only once; put a weight before each data path, "
                "or train for less"
            )
        return samples

    def _is_usable(self, name: str, source: _Source, alone: bool) -> bool:
        config = self._config
        tokens, needed = count_tokens(source.documents, source.part), config.seq_length + 1
        if tokens >= needed:
            return True
        shortage = (
            f"the {name} part of {source.documents.name} has {tokens} tokens in "
            f"{len(source.part)} documents, and one sample takes {needed}"
        )
        if name == _NAMES[0]:
            raise UsageError(f"{shortage}; add data, or change --seq-length or --split")
        # Megatron repeats a short part until it fills samples. Do so where it was asked for.
        asked_for = config.blend is None or config.split != DataConfig.split
        if tokens and asked_for and (alone or source.weight is not None):
            return True
        self.notices.append(f"{shortage}, so it is left out")
        return False

    def _by_weight(self, sources: list[_Source], size: int) -> Samples:
        weights = normalized([source.weight or 0 for source in sources]).tolist()
        shares = [math.ceil(size * weight) for weight in weights]
        parts = [
            self._packed(source, math.ceil(share * _SURPLUS))
            for source, share in zip(sources, shares, strict=True)
        ]
        return BlendedSamples(parts, weights, sum(shares), self._cache(sources[0], size))

    def _by_length(self, sources: list[_Source], size: int) -> Samples:
        parts = [self._packed(source, None) for source in sources]
        lengths = [len(part) for part in parts]
        size = min(size, sum(lengths))
        return BlendedSamples(parts, lengths, size, self._cache(sources[0], size))

    def _packed(self, source: _Source, wanted: int | None) -> Samples:
        return PackedSamples(
            source.documents,
            source.part,
            wanted=wanted,
            seq_length=self._config.seq_length,
            seed=self._seed,
            cache=self._cache(source, len(source.part) + (wanted or 0)),
        )

    def _cache(self, source: _Source, entries: int) -> IndexCache | None:
        if self._config.cache_path:
            return IndexCache(Path(self._config.cache_path), self.notices)
        if self._config.mock or entries < _WORTH_CACHING:
            return None
        return IndexCache(Path(source.documents.name, "cache"), self.notices)  # As Megatron does.
