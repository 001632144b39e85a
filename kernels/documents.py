"""What attention kernels derive from `document_starts`, once for all layers of a micro-batch."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Derived = TypeVar("Derived")

# By storage, as recomputation hands the backward another tensor over the same memory.
_derived: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, Any]] = (
    weakref.WeakKeyDictionary()
)


def once_per_micro_batch(derive: Callable[[Tensor], Derived]) -> Callable[[Tensor], Derived]:
    """The result lives as long as the starts do, so it must not refer to them."""

    @functools.wraps(derive)
    def cached(starts: Tensor) -> Derived:
        known = _derived.setdefault(starts.untyped_storage(), {})
        version = None if starts.is_inference() else starts._version
        key = derive, starts.storage_offset(), starts.shape, starts.stride(), version
        if key not in known:
            known[key] = derive(starts)
        return known[key]

    return cached


@once_per_micro_batch
def document_stops(starts: Tensor) -> Tensor:
    """int32 [batch, seq]: for each key, the first later query that does not see it."""
    keys = torch.arange(starts.shape[1], dtype=starts.dtype, device=starts.device)
    keys = keys.expand_as(starts).contiguous()
    return torch.searchsorted(starts.contiguous(), keys, right=True, out_int32=True)
