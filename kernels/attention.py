"""Causal attention in PyTorch: its fused kernels, unless there is dropout or a soft cap."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from megazero.errors import UsageError
from megazero.kernels.attention_past import attend_to_past, can_attend_to_past
from megazero.kernels.documents import document_lengths
from megazero.kernels.dropout import dropped
from megazero.kernels.interface import AttentionOptions
from megazero.sharding.randomness import derive

# With dropout, a soft cap or a window, queries go in this many blocks at most, of at least this
# many rows.
MOST_BLOCKS = 8
FEWEST_ROWS = 64
# Packed documents and windows need a mask, and a soft cap needs the scores. In a sequence longer
# than this they are made for MASK_ROWS queries at a time, and again in the backward, so that memory
# stays linear. Shorter ones are faster without that.
LONGEST_WHOLE_MASK = 1024
MASK_ROWS = 512
# On a CPU, documents of this length on average each get a call of their own, and need no mask.
_WORTH_A_CALL = 32


def checked(options: AttentionOptions, length: int) -> AttentionOptions:
    """Without a window that covers all `length` keys. Every backend starts with this."""
    _, dropout, seeds, window, scale, softcap, _ = options
    for name, number in ("window", window), ("scale", scale), ("softcap", softcap):
        # The libraries read 0 or -1 as none, each in its own way.
        if number is not None and not number > 0:
            raise UsageError(f"attention's {name} must be positive or None, not {number}")
    if dropout and seeds is None:
        raise UsageError(f"attention's dropout of {dropout} needs seeds")
    if window is None or window < length:
        return options
    return AttentionOptions(*options[:3], None, *options[4:])


def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    length = query.shape[1]
    options = checked(options, key.shape[1])
    if lengths := _long_documents(query, options):
        return _by_documents(query, key, value, options, lengths)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if options.dropout or options.softcap:
        return _unfused(query, key, value, options)
    if options.document_starts is None and options.window is None:
        if length == key.shape[2]:
            return _causal(query, key, value, options.scale).transpose(1, 2)
        if can_attend_to_past(query, key, value):
            return attend_to_past(query, key, value, options.scale).transpose(1, 2)
    rows = _block_rows(length) if options.window else length
    return _by_blocks(_masked, rows, query, key, value, options)


def _long_documents(query: Tensor, options: AttentionOptions) -> list[list[int]]:
    """Their lengths, where attending to each apart is faster. A mask spares a CPU no work."""
    starts = options.document_starts
    # Dropout's masks go by a token's place in its sample, and a compiled graph has fixed shapes.
    if starts is None or not query.is_cpu or options.dropout or torch.compiler.is_compiling():
        return []
    lengths = document_lengths(starts)
    return lengths if starts.numel() >= _WORTH_A_CALL * sum(map(len, lengths)) else []


def _by_documents(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, lengths: list[list[int]]
) -> Tensor:
    alone, past = options._replace(document_starts=None), key.shape[1] - query.shape[1]
    results = []
    for queries, keys, values, own in zip(query, key, value, lengths, strict=True):
        counts = [min(n, max(0, stop - past)) for n, stop in zip(own, accumulate(own), strict=True)]
        documents = zip(queries.split(counts), keys.split(own), values.split(own), strict=True)
        results += [
            attention(q[None], k[None], v[None], alone)[0] for q, k, v in documents if len(q)
        ]
    return torch.cat(results).view(query.shape)


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """The same with cuDNN first in line, where PyTorch does not put it on every card."""
    options = checked(options, key.shape[1])
    if options.document_starts is not None or options.window:
        return attention(query, key, value, options)  # It would build a plan for each block's mask.
    order = [
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.MATH,
    ]
    with sdpa_kernel(order, set_priority=True):
        return attention(query, key, value, options)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    if not query.is_meta:
        return F.scaled_dot_product_attention(query, key, value, mask, **options)
    # On a dry run's meta tensors PyTorch would store every score, as it does on no real device.
    bias = None if mask is None else torch.empty_like(mask, dtype=query.dtype)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return flash(query, key, value, is_causal=options["is_causal"], attn_mask=bias)[0]


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    group = query.shape[1] // key.shape[1]
    if group > 1 and not query.is_cpu and query.dtype == torch.float32:
        # The one CUDA kernel that takes fp32 has no grouped queries, and PyTorch would fall back
        # to storing every score.
        key, value = (x.repeat_interleave(group, dim=1) for x in (key, value))
    grouped = query.shape[1] != key.shape[1]
    return fused_attention(query, key, value, None, is_causal=True, scale=scale, enable_gqa=grouped)


def _block_rows(length: int) -> int:
    return max(FEWEST_ROWS, -(-length // MOST_BLOCKS))


def _by_blocks(
    attend: Callable[..., Tensor],
    rows: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    *rest: Any,
) -> Tensor:
    """[batch, seq, heads, size], from blocks of up to `rows` queries.

    A block gets the keys from its first query's window to its last query, and where those stop.
    """
    length, window, past = query.shape[2], options.window, key.shape[2] - query.shape[2]
    masks = options.document_starts is not None or window is not None or not options.dropout
    recompute = key.shape[2] > LONGEST_WHOLE_MASK and (masks or options.softcap is not None)
    recompute |= past > 0 and attend is _unfused_block  # It would keep copies of fetched keys.
    if recompute:
        rows = min(rows, MASK_ROWS)
    blocks = []
    for index, block in enumerate(query.split(rows, dim=2) if length > rows else [query]):
        first = past + index * rows
        stop = first + block.shape[2]
        seen = slice(max(0, first - window + 1) if window else 0, stop)
        arguments = block, key[:, :, seen], value[:, :, seen], stop, options, *rest
        if recompute:
            out = checkpoint(attend, *arguments, use_reentrant=False, preserve_rng_state=False)
        else:
            out = attend(*arguments)
        blocks.append(out.transpose(1, 2))
    return torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0]


def _visible(query: Tensor, key: Tensor, stop: int, options: AttentionOptions) -> Tensor:
    """Which keys each query sees, for [batch, heads, ...]. Both end at position `stop`."""
    rows = query.shape[2]
    keys = torch.arange(stop - key.shape[2], stop, dtype=torch.int32, device=query.device)
    queries = keys[-rows:, None]
    visible = keys <= queries
    if options.window:
        visible = visible & (keys > queries - options.window)
    if options.document_starts is None:
        return visible
    return visible & (keys >= options.document_starts[:, None, stop - rows : stop, None])


def _masked(
    query: Tensor, key: Tensor, value: Tensor, stop: int, options: AttentionOptions
) -> Tensor:
    (batch, heads, rows, size), kv_heads = query.shape, key.shape[1]
    mask = _visible(query, key, stop, options)
    if heads > kv_heads and not query.is_cpu:
        # The CUDA kernel that takes a mask has no grouped queries: a group's heads go as rows.
        query = query.reshape(batch, kv_heads, -1, size)
        mask = mask.repeat(1, 1, heads // kv_heads, 1)
    grouped = query.shape[1] != kv_heads
    out = fused_attention(
        query, key, value, mask, is_causal=False, scale=options.scale, enable_gqa=grouped
    )
    return out.reshape(batch, heads, rows, size)


def _unfused(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Blocks of queries also bound the integer temporaries of dropout's hash."""
    _, _, length, size = query.shape
    row_keys = None
    if options.dropout:
        assert options.seeds is not None
        places = options.first_key + torch.arange(key.shape[2], device=query.device)
        row_keys = derive(options.seeds.unsqueeze(-1), places)
    # Scores rounded to 16 bits would lose most of a softmax's accuracy.
    wide = torch.promote_types(query.dtype, torch.float32)
    query = query.to(wide) * (options.scale or size**-0.5)
    if length == key.shape[2]:  # A copy of other ranks' keys would be kept for backward.
        key, value = key.to(wide).contiguous(), value.contiguous()
    arguments = query, key, value, options, row_keys
    out = _by_blocks(_unfused_block, _block_rows(length), *arguments).contiguous()
    return out / (1 - options.dropout) if options.dropout else out


def _unfused_block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    stop: int,
    options: AttentionOptions,
    row_keys: Tensor | None,
) -> Tensor:
    (batch, heads, rows, size), (_, kv_heads, columns, _) = query.shape, key.shape
    # A group's heads are stacked as rows, so that keys and values are not repeated.
    scores = query.reshape(batch, kv_heads, -1, size) @ key.to(query.dtype).mT
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    hidden = torch.where(_visible(query, key, stop, options), 0, -torch.inf)
    weights = (scores.view(batch, heads, rows, columns) + hidden).softmax(-1).to(value.dtype)
    if row_keys is not None:
        first = options.first_key + stop - columns
        gone = dropped(row_keys[:, :, stop - rows : stop], columns, options.dropout, first)
        weights = torch.where(gone, 0, weights)
    return (weights.view(batch, kv_heads, -1, columns) @ value).view(query.shape)
