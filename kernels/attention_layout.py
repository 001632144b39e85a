"""How fused attention kernels want their [batch, seq, heads, size] tensors laid out in memory."""

from collections.abc import Sequence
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
    """For dQ, dK and dV: side by side, as the projection that made the three wants them.

    If there are more keys than queries, dK and dV follow dQ instead.
    """
    batch, length, heads, size = query.shape
    if length != key.shape[1]:
        return query.new_empty(query.numel() + 2 * key.numel())
    return query.new_empty((batch, length, heads + 2 * key.shape[2], size))


def gradient_parts(buffer: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """dQ, and dK beside dV."""
    if buffer.dim() > 1:
        return buffer[:, :, : query.shape[2]], buffer[:, :, query.shape[2] :]
    first, rest = buffer[: query.numel()], buffer[query.numel() :]
    return first.view(query.shape), rest.view(*key.shape[:2], -1, key.shape[3])


def gradients(buffer: Tensor, query: Tensor, key: Tensor) -> Sequence[Tensor]:
    if buffer.dim() > 1:
        return buffer.split_with_sizes([query.shape[2], key.shape[2], key.shape[2]], 2)
    grad_query, both = gradient_parts(buffer, query, key)
    return [grad_query, *both.chunk(2, 2)]
