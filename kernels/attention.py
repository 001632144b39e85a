"""Causal attention in PyTorch: its fused kernels, unless there is dropout."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from megazero.kernels.dropout import dropped
from megazero.sharding.randomness import derive

# With dropout, queries go in this many blocks at most, of at least this many rows.
MOST_BLOCKS = 8
FEWEST_ROWS = 64
# Packed documents need a mask. In a sequence longer than this it is made for MASK_ROWS queries at a
# time, and again in the backward, so that memory stays linear. Shorter ones are faster whole.
LONGEST_WHOLE_MASK = 1024
MASK_ROWS = 512


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None,
    dropout: float,
    seeds: Tensor | None,
) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if dropout == 0 and document_starts is None:
        return _causal(query, key, value).transpose(1, 2)
    if dropout == 0:
        return _by_blocks(_masked, query.shape[2], query, key, value, document_starts)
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


def _causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    group = query.shape[1] // key.shape[1]
    if group > 1 and query.is_cuda and query.dtype == torch.float32:
        # The one CUDA kernel that takes fp32 has no grouped queries, and PyTorch would fall back
        # to storing every score.
        key, value = (x.repeat_interleave(group, dim=1) for x in (key, value))
    return F.scaled_dot_product_attention(
        query, key, value, None, is_causal=True, enable_gqa=query.shape[1] != key.shape[1]
    )


def _by_blocks(
    attend: Callable[..., Tensor],
    rows: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None,
    *rest: Any,
) -> Tensor:
    """[batch, seq, heads, size], from blocks of up to `rows` queries, which skip later keys."""
    recompute = document_starts is not None and query.shape[2] > LONGEST_WHOLE_MASK
    if recompute:
        rows = min(rows, MASK_ROWS)
    blocks = []
    for index, block in enumerate(query.split(rows, dim=2) if query.shape[2] > rows else [query]):
        stop = index * rows + block.shape[2]
        arguments = block, key[:, :, :stop], value[:, :, :stop], document_starts, *rest
        if recompute:
            out = checkpoint(attend, *arguments, use_reentrant=False, preserve_rng_state=False)
        else:
            out = attend(*arguments)
        blocks.append(out.transpose(1, 2))
    return torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0]


def _masked(query: Tensor, key: Tensor, value: Tensor, document_starts: Tensor) -> Tensor:
    """The queries are the last of the positions that there are keys for."""
    (batch, heads, rows, size), (_, kv_heads, stop, _) = query.shape, key.shape
    mask = _visible(document_starts, stop - rows, stop, query.device)
    if heads > kv_heads and query.is_cuda:
        # The CUDA kernel that takes a mask has no grouped queries: a group's heads go as rows.
        query = query.reshape(batch, kv_heads, -1, size)
        mask = mask.repeat(1, 1, heads // kv_heads, 1)
    out = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=False, enable_gqa=query.shape[1] != kv_heads
    )
    return out.reshape(batch, heads, rows, size)


def _with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None,
    dropout: float,
    seeds: Tensor,
) -> Tensor:
    """Blocks of queries also bound the hash's integer temporaries."""
    _, _, length, size = query.shape
    row_keys = derive(seeds.unsqueeze(-1), torch.arange(length, device=query.device))
    # Scores rounded to 16 bits would lose most of a softmax's accuracy.
    wide = torch.promote_types(query.dtype, torch.float32)
    query, key = query.to(wide) * size**-0.5, key.to(wide).contiguous()
    rows = max(FEWEST_ROWS, -(-length // MOST_BLOCKS))
    arguments = query, key, value.contiguous(), document_starts, row_keys, dropout
    return _by_blocks(_dropping, rows, *arguments).contiguous() / (1 - dropout)


def _dropping(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None,
    row_keys: Tensor,
    dropout: float,
) -> Tensor:
    (batch, heads, rows, size), (_, kv_heads, stop, _) = query.shape, key.shape
    first = stop - rows
    # A group's heads are stacked as rows, so that keys and values are not repeated.
    scores = query.reshape(batch, kv_heads, -1, size) @ key.mT
    hidden = torch.where(_visible(document_starts, first, stop, query.device), 0, -torch.inf)
    weights = (scores.view(batch, heads, rows, stop) + hidden).softmax(-1).to(value.dtype)
    weights = torch.where(dropped(row_keys[:, :, first:stop], stop, dropout), 0, weights)
    return (weights.view(batch, kv_heads, -1, stop) @ value).view(query.shape)
