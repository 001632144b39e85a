"""Causal attention in PyTorch: its fused kernels, unless there is dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megazero.kernels.dropout import dropped
from megazero.sharding.randomness import derive

# With dropout, queries go in this many blocks at most, of at least this many rows.
MOST_BLOCKS = 8
FEWEST_ROWS = 64


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None,
    dropout: float,
    seeds: Tensor | None,
) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if dropout == 0:
        return _fused(query, key, value, document_starts).transpose(1, 2)
    assert seeds is not None
    return _with_dropout(query, key, value, document_starts, dropout, seeds)


def cudnn_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None,
    dropout: float,
    seeds: Tensor | None,
) -> Tensor:
    """The same with cuDNN first in line, where PyTorch does not put it on every card."""
    order = [
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.MATH,
    ]
    with sdpa_kernel(order, set_priority=True):
        return attention(query, key, value, document_starts, dropout, seeds)


def _visible(document_starts: Tensor | None, first: int, stop: int, device: torch.device) -> Tensor:
    """Which of the keys before `stop` the queries from `first` on see, for [batch, heads, ...]."""
    keys = torch.arange(stop, dtype=torch.int32, device=device)
    visible = keys <= keys[first:, None]
    if document_starts is None:
        return visible
    return visible & (keys >= document_starts[:, None, first:stop, None])


def _fused(query: Tensor, key: Tensor, value: Tensor, document_starts: Tensor | None) -> Tensor:
    group = query.shape[1] // key.shape[1]
    mask = None
    if document_starts is not None:
        mask = _visible(document_starts, 0, query.shape[2], query.device)
    if group > 1 and query.is_cuda and (mask is not None or query.dtype == torch.float32):
        # The one CUDA kernel that takes these has no grouped queries, and PyTorch would fall back
        # to storing every score.
        key, value = (x.repeat_interleave(group, dim=1) for x in (key, value))
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, enable_gqa=query.shape[1] != key.shape[1]
    )


def _with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None,
    dropout: float,
    seeds: Tensor,
) -> Tensor:
    """Blocks of queries skip the keys after them, and bound the hash's integer temporaries."""
    batch, heads, length, size = query.shape
    row_keys = derive(seeds.unsqueeze(-1), torch.arange(length, device=query.device))
    # Scores rounded to 16 bits would lose most of a softmax's accuracy.
    wide = torch.promote_types(query.dtype, torch.float32)
    query, key = query.to(wide) * size**-0.5, key.to(wide).contiguous()
    value = value.contiguous()
    rows = max(FEWEST_ROWS, -(-length // MOST_BLOCKS))
    blocks = []
    for index, block in enumerate(query.split(rows, dim=2)):
        first, stop = index * rows, index * rows + block.shape[2]
        # A group's heads are stacked as rows, so that keys and values are not repeated.
        stacked = (batch, key.shape[1], -1)
        scores = block.reshape(*stacked, size) @ key[:, :, :stop].mT
        hidden = torch.where(_visible(document_starts, first, stop, query.device), 0, -torch.inf)
        weights = (scores.view(batch, heads, -1, stop) + hidden).softmax(-1).to(value.dtype)
        weights = torch.where(dropped(row_keys[:, :, first:stop], stop, dropout), 0, weights)
        mixed = weights.view(*stacked, stop) @ value[:, :, :stop]
        blocks.append(mixed.view(block.shape).transpose(1, 2))
    return torch.cat(blocks, dim=1) / (1 - dropout)
