"""How fused attention kernels want their [batch, seq, heads, size] tensors laid out in memory."""

from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16  # Bytes that a thread, or the copy engine, reads at once.


def aligned(x: Tensor) -> Tensor:
    """`x` itself if each head starts on a multiple of 16 bytes, as a model's do, or else a copy."""
    sample, position, head, channel = x.stride()
    offsets = (x.storage_offset() | sample | position | head) * x.itemsize
    if channel == 1 and offsets % ALIGNMENT == 0 and sample and position and head:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def gradient_buffer(query: Tensor, key: Tensor, *_: Any) -> Tensor:
    """dQ, dK and dV side by side, as the projection that made the three wants them."""
    batch, length, heads, size = query.shape
    return query.new_empty((batch, length, heads + 2 * key.shape[2], size))
