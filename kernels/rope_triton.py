"""Rotary position embeddings, and the split of a fused QKV projection, in Triton.

One kernel does both, in both directions: it copies heads from each source to its target, and
rotates them on the way. The gradient is the opposite rotation. Tensors arrive as (pointer, batch
stride, position stride, head stride).
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megazero.kernels.launch import (
    ceil_div,
    launch,
    load_wide,
    next_power_of_2,
    program,
    strided,
)
from megazero.kernels.opaque import opaque
from megazero.kernels.rope import split_heads

TILE = 2048
# A program takes one head of this many tokens, so a bias gradient's partial sums are small.
BAND = tl.constexpr(128)


@triton.jit
def _at(tensor: tl.tensor, sample: tl.tensor, position: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tensor[0] + sample * tensor[1] + position * tensor[2] + head * tensor[3]


@triton.jit
def _rotate(
    x: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    exists: tl.tensor,
    direction: tl.tensor,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """The pointers are to the start of each row."""
    pair = tl.arange(0, COLUMNS)[None, :]
    inside = exists & (pair < PAIRS)
    c, s = load_wide(cos + pair, inside), load_wide(sin + pair, inside) * direction
    if INTERLEAVED:
        channel = tl.arange(0, 2 * COLUMNS)[None, :]
        rotated = exists & (channel < 2 * PAIRS)
        a, b = tl.split(tl.reshape(load_wide(x + channel, rotated), (x.shape[0], COLUMNS, 2)))
        turned = tl.join(a * c - b * s, b * c + a * s)
        tl.store(out + channel, tl.reshape(turned, (x.shape[0], 2 * COLUMNS)), rotated)
    else:
        a, b = load_wide(x + pair, inside), load_wide(x + PAIRS + pair, inside)
        tl.store(out + pair, a * c - b * s, inside)
        tl.store(out + PAIRS + pair, b * c + a * s, inside)


@triton.jit
def _move_heads(
    sources: tl.tensor,
    targets: tl.tensor,
    tables: tl.tensor,
    column_sums: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIR_COLUMNS: tl.constexpr,
) -> None:
    """The first source has HEADS heads, and any others KV_HEADS. The third is not rotated.

    Without `targets` the sources are changed in place.
    """
    all_heads = HEADS + (len(sources) - 1) * KV_HEADS
    band, head = program() // all_heads, program() % all_heads
    channel = tl.arange(0, COLUMNS)[None, :]
    for part in tl.static_range(len(sources)):
        own = head if part == 0 else head - HEADS - (part - 1) * KV_HEADS
        if (own >= 0) & (own < (HEADS if part == 0 else KV_HEADS)):
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for tile in range(tl.cdiv(tl.minimum(BAND, tokens - band * BAND), ROWS)):
                token = band * BAND + tile * ROWS + tl.arange(0, ROWS)[:, None]
                sample, position, exists = token // length, token % length, token < tokens
                x = _at(sources[part], sample, position, own)
                out = x if targets is None else _at(targets[part], sample, position, own)
                if PAIRS > 0 and part < 2:
                    cos = tables[0][0] + sample * tables[0][1] + position * tables[0][2]
                    sin = tables[1][0] + sample * tables[1][1] + position * tables[1][2]
                    _rotate(x, out, cos, sin, exists, direction, PAIRS, PAIR_COLUMNS, INTERLEAVED)
                    if SIZE > 2 * PAIRS and targets is not None:
                        rest = exists & (channel >= 2 * PAIRS) & (channel < SIZE)
                        tl.store(out + channel, tl.load(x + channel, rest), rest)
                else:
                    values = tl.load(x + channel, exists & (channel < SIZE), other=0.0)
                    total += values.to(tl.float32)
                    tl.store(out + channel, values, exists & (channel < SIZE))
            if column_sums is not None:
                sums = tl.sum(total, 0)[None, :]
                tl.store(column_sums + program() * SIZE + channel, sums, channel < SIZE)


@functools.cache
def _tiling(size: int, pairs: int) -> dict[str, int]:
    columns = next_power_of_2(size)
    return {
        "SIZE": size,
        "PAIRS": pairs,
        "ROWS": min(BAND.value, max(1, TILE // columns)),
        "COLUMNS": columns,
        "PAIR_COLUMNS": next_power_of_2(max(1, pairs)),
    }


def _move(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor] | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    direction: float,
    column_sums: Tensor | None = None,
) -> None:
    """`column_sums` is only for heads that are not rotated."""
    batch, length, heads, size = sources[0].shape
    kv_heads, pairs, tables = sources[-1].shape[2], 0, None
    if cos is not None and sin is not None:
        pairs = cos.shape[-1]
        tables = strided(cos.expand(batch, length, pairs), sin.expand(batch, length, pairs))
    launch(
        _move_heads,
        sources[0].device,
        ceil_div(batch * length, BAND.value) * (heads + (len(sources) - 1) * kv_heads),
        *(strided(*sources), targets and strided(*targets), tables, column_sums),
        *(batch * length, length, direction),
        HEADS=heads,
        KV_HEADS=kv_heads,
        INTERLEAVED=interleaved,
        **_tiling(size, pairs),
    )


def _empty_like_each(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


@opaque("rope", _empty_like_each)
def _rotated(
    tensors: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, direction: float
) -> list[Tensor]:
    results = _empty_like_each(tensors)
    _move(tensors, results, cos, sin, interleaved, direction)
    return results


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotated([x], cos, sin, interleaved, 1.0)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated([grad], cos, sin, ctx.interleaved, -1.0)[0], None, None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return _Rope.apply(x, cos, sin, interleaved)


def _fused_shape(parts: Sequence[Tensor]) -> tuple[int, ...]:
    batch, length, heads, size = parts[0].shape
    return batch, length, heads + 2 * parts[1].shape[2], size


def _join_buffers(grads: list[Tensor], summed: bool, *_: Any) -> list[Tensor]:
    batch, length, heads, size = shape = _fused_shape(grads)
    fused, bands = grads[0].new_empty(shape), ceil_div(batch * length, BAND.value)
    return (
        [fused, fused.new_empty((bands, heads * size), dtype=torch.float32)] if summed else [fused]
    )


@opaque("join_qkv", _join_buffers)
def _join(
    grads: list[Tensor], summed: bool, cos: Tensor | None, sin: Tensor | None, interleaved: bool
) -> list[Tensor]:
    """The gradient of the fused projection and, if `summed`, partial sums over its tokens."""
    fused, *sums = results = _join_buffers(grads, summed)
    _move(grads, split_heads(fused, grads[1].shape[2]), cos, sin, interleaved, -1.0, *sums)
    return results


def _already_joined(grads: Sequence[Tensor]) -> Tensor | None:
    """The buffer that holds them side by side, as our Triton attention leaves them."""
    fused = grads[0]._base
    if fused is None or fused.shape != _fused_shape(grads) or not fused.is_contiguous():
        return None
    strides, offset = fused.stride(), fused.storage_offset()
    for grad in grads:
        if grad._base is not fused or grad.storage_offset() != offset or grad.stride() != strides:
            return None
        offset += grad.shape[2] * strides[2]
    return fused


class _SplitQkv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        kv_heads: int,
        bias: Tensor | None,
        cos: Tensor | None,
        sin: Tensor | None,
        interleaved: bool,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.biased = interleaved, bias is not None
        parts = split_heads(qkv, kv_heads)
        if cos is None or sin is None:
            return parts
        return tuple(_rotated(list(parts), cos, sin, interleaved, 1.0))

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        grads, sums = [query, key, value], []
        fused = None if torch.compiler.is_compiling() else _already_joined(grads)
        if fused is None:
            fused, *sums = _join(grads, ctx.biased and cos is None, cos, sin, ctx.interleaved)
        elif cos is not None:
            _move(grads[:2], None, cos, sin, ctx.interleaved, -1.0)
        grad_bias = None
        if ctx.biased:
            rows = sums[0] if sums else fused.flatten(2).flatten(0, 1)
            grad_bias = rows.sum(0, dtype=torch.float32)
        return fused, None, grad_bias, None, None, None


def split_qkv(
    qkv: Tensor,
    kv_heads: int,
    bias: Tensor | None,
    rotary: tuple[Tensor, Tensor] | None,
    interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    cos, sin = rotary or (None, None)
    return _SplitQkv.apply(qkv, kv_heads, bias, cos, sin, interleaved)
