"""What attention kernels derive from `document_starts`, once for all layers of a micro-batch."""

import functools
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
def document_lengths(starts: Tensor) -> list[int]:
    """Of all samples' documents, end to end."""
    host = _known_about(starts).get("host", starts).cpu().numpy()
    return np.diff(np.flatnonzero(host == np.arange(host.shape[1])), append=host.size).tolist()


class DocumentGroup(NamedTuple):
    """Consecutive documents, as one call of a variable-length kernel takes them."""

    tokens: slice  # Of all samples, end to end.
    cu_seqlens: Tensor  # int32 [documents + 1]: where each starts within the group, and the end.
    max_seqlen: int


@once_per_micro_batch
def document_groups(starts: Tensor) -> list[DocumentGroup]:
    """The host needs the sizes and the device the boundaries, so each works out its own."""
    edges = np.cumsum([0, *document_lengths(starts)])
    begun = (starts == _positions(starts)).flatten().cumsum(0)
    numbers = torch.arange(1, len(edges) + 1, device=starts.device)
    cu_seqlens = torch.searchsorted(begun, numbers, out_int32=True)
    groups = []
    for index in range(0, len(edges) - 1, MOST_DOCUMENTS):
        own = slice(index, index + MOST_DOCUMENTS + 1)
        first, stop = int(edges[own][0]), int(edges[own][-1])
        # At a length of 1, FlashAttention takes a path for decoding that has another layout.
        longest = max(2, int(np.diff(edges[own]).max()))
        groups.append(DocumentGroup(slice(first, stop), cu_seqlens[own] - first, longest))
    return groups
