"""What attention kernels derive from `document_starts`, once for all layers of a micro-batch."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Derived = TypeVar("Derived")

# FlashAttention's backward takes 128 rows of fp32 scratch for each document, however short. A
# sample that is padded with end tokens has thousands, so they are given this many at a time.
MOST_DOCUMENTS = 256

# By storage, as recomputation hands the backward another tensor over the same memory.
_derived: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, dict[object, Any]]] = (
    weakref.WeakKeyDictionary()
)


def _known_about(starts: Tensor) -> dict[object, Any]:
    version = None if starts.is_inference() else starts._version
    view = starts.storage_offset(), starts.shape, starts.stride(), version
    return _derived.setdefault(starts.untyped_storage(), {}).setdefault(view, {})


def once_per_micro_batch(derive: Callable[..., Derived]) -> Callable[..., Derived]:
    """The result lives as long as the starts do, so it must not refer to them."""

    @functools.wraps(derive)
    def cached(starts: Tensor, *settings: Hashable) -> Derived:
        known, key = _known_about(starts), (derive, settings)
        if key not in known:
            known[key] = derive(starts, *settings)
        return known[key]

    return cached


def move_starts(starts: Tensor, device: torch.device) -> Tensor:
    """Remembers the host's copy, so that `document_groups` need not wait for the device."""
    moved = starts.to(device, non_blocking=True)
    if starts.is_cpu and not moved.is_cpu:
        _known_about(moved)["host"] = starts
    return moved


def _positions(starts: Tensor) -> Tensor:
    return torch.arange(starts.shape[1], dtype=starts.dtype, device=starts.device)


@once_per_micro_batch
def document_stops(starts: Tensor) -> Tensor:
    """int32 [batch, seq]: for each key, the first later query that does not see it."""
    keys = _positions(starts).expand_as(starts).contiguous()
    return torch.searchsorted(starts.contiguous(), keys, right=True, out_int32=True)


@once_per_micro_batch
def window_starts(starts: Tensor, window: int) -> Tensor:
    """int32 [batch, seq]: each query's first key, within both its document and its window."""
    return torch.maximum(starts, _positions(starts) - (window - 1))


@once_per_micro_batch
def starts_within(starts: Tensor, keys: range) -> Tensor:
    """Those of a range of positions, counted from its first."""

    def cut(whole: Tensor) -> Tensor:
        return (whole[:, keys.start : keys.stop] - keys.start).clamp_(min=0)

    own = cut(starts)
    if (host := _known_about(starts).get("host")) is not None:
        _known_about(own)["host"] = cut(host)
    return own


@once_per_micro_batch
def document_lengths(starts: Tensor) -> list[list[int]]:
    """Of each sample's documents."""
    host = _known_about(starts).get("host", starts).cpu().numpy()
    firsts = (np.flatnonzero(row == np.arange(len(row))) for row in host)
    return [np.diff(own, append=host.shape[1]).tolist() for own in firsts]


class DocumentGroup(NamedTuple):
    """Consecutive documents, as one call of a variable-length kernel takes them."""

    queries: slice  # Of all samples, end to end.
    keys: slice
    # int32 [documents + 1]: where each starts within the group, and the end.
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


@once_per_micro_batch
def document_groups(starts: Tensor, past: int = 0) -> list[DocumentGroup]:
    """Of the documents that have a query. Each sample's first `past` positions have none.

    The host needs the sizes and the device the boundaries, so each works out its own.
    """
    lengths, width = document_lengths(starts), starts.shape[1]
    edges = np.cumsum([0, *itertools.chain(*lengths)])
    begun = (starts == _positions(starts)).flatten().cumsum(0)
    numbers = torch.arange(1, len(edges) + 1, device=starts.device)
    on_device = torch.searchsorted(begun, numbers, out_int32=True)
    # Runs of keys that are all queries. Where samples have a past, no call can span two.
    runs = [(end - width + past, end) for end in range(width, starts.numel() + 1, width)]
    groups = []
    for sample, (begin, end) in enumerate(runs if past else [(0, starts.numel())]):
        low, high = np.searchsorted(edges, [begin, end - 1], side="right")
        for index in range(low - 1, high, MOST_DOCUMENTS):
            own = slice(index, min(index + MOST_DOCUMENTS, high) + 1)
            keys, queries = edges[own], np.maximum(edges[own], begin)
            cu_keys = on_device[own] - int(keys[0])
            cu_queries = (on_device[own] - int(queries[0])).clamp_(min=0) if past else cu_keys
            # At a length of 1, FlashAttention takes a path for decoding that has another layout.
            most_q, most_k = (max(2, int(np.diff(x).max())) for x in (queries, keys))
            rows = queries - (sample + 1) * past
            own_q, own_k = (slice(int(x[0]), int(x[-1])) for x in (rows, keys))
            groups.append(DocumentGroup(own_q, own_k, cu_queries, cu_keys, most_q, most_k))
    return groups
