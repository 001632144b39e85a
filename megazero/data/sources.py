"""The datasets that a run's data settings name, opened and cut into splits."""

import hashlib
import itertools
import resource
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megazero.config.data import Blend, DataConfig
from megazero.data.blend import normalized
from megazero.data.indexed import IndexedDocuments, read_header
from megazero.data.mock import MockDocuments
from megazero.data.samples import Documents
from megazero.errors import UsageError


@dataclass(frozen=True)
class Source:
    """One dataset's contribution to one split."""

    documents: Documents
    part: range
    weight: float | None

    @cached_property
    def tokens(self) -> int:
        return self.documents.count_tokens(self.part)

    def shortage(self, split: str, needed: int) -> str | None:
        if self.tokens >= needed:
            return None
        return (
            f"the {split} part of {self.documents.name} has {self.tokens} tokens in "
            f"{len(self.part)} documents, and one sample takes {needed}"
        )


class Sources(NamedTuple):
    train: list[Source]
    valid: list[Source]
    test: list[Source]

    @property
    def fingerprint(self) -> str:
        """Of the datasets' contents, weights and split, not of their paths. Checkpoints hold it."""
        contents = [[(s.documents.fingerprint, s.part, s.weight) for s in split] for split in self]
        return hashlib.sha256(repr(contents).encode()).hexdigest()[:32]

    @property
    def training_fingerprint(self) -> str:
        return Sources(self.train, [], []).fingerprint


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


def open_sources(
    config: DataConfig,
    vocab_size: int,
    eod: int | None,
    open_documents: Callable[[str, int], Documents] = IndexedDocuments,
) -> Sources:
    if eod is None:
        _refuse_end_token_settings(config)
    if config.mock:  # Megatron cuts it in thirds, whatever --split says.
        mock = MockDocuments(vocab_size, eod)
        return Sources(*([Source(mock, part, None)] for part in _cut(mock, (1, 1, 1))))
    prefixes = _prefixes(config)
    _allow_open_files(5 * len(prefixes))  # Two files each, and a cached index for each split.
    opened = {prefix: open_documents(prefix, vocab_size) for prefix in prefixes}
    sources = Sources([], [], [])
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
                sources[split].append(Source(documents, part, weight))
    return sources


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
