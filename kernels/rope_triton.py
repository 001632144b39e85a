"""Rotary position embeddings in Triton. The gradient is the opposite rotation."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megazero.kernels.launch import launch, load_wide, program, unit_stride

TILE = 2048


@triton.jit
def _rope(
    x: tl.tensor,
    x_strides: tl.tensor,
    cos: tl.tensor,
    cos_strides: tl.tensor,
    sin: tl.tensor,
    sin_strides: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    PAIR_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    row = program() * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // HEADS, row % HEADS
    sample, position = token // length, token % length
    x += sample * x_strides[0] + position * x_strides[1] + head * x_strides[2]
    out += row * SIZE
    pair = tl.arange(0, PAIR_COLUMNS)[None, :]
    inside = (row < rows) & (pair < PAIRS)
    c = load_wide(cos + sample * cos_strides[0] + position * cos_strides[1] + pair, inside)
    s = load_wide(sin + sample * sin_strides[0] + position * sin_strides[1] + pair, inside)
    s *= direction
    if INTERLEAVED:
        channel = tl.arange(0, 2 * PAIR_COLUMNS)[None, :]
        rotated = (row < rows) & (channel < 2 * PAIRS)
        a, b = tl.split(tl.reshape(load_wide(x + channel, rotated), (ROWS, PAIR_COLUMNS, 2)))
        turned = tl.join(a * c - b * s, b * c + a * s)
        tl.store(out + channel, tl.reshape(turned, (ROWS, 2 * PAIR_COLUMNS)), rotated)
    else:
        a, b = load_wide(x + pair, inside), load_wide(x + PAIRS + pair, inside)
        tl.store(out + pair, a * c - b * s, inside)
        tl.store(out + PAIRS + pair, b * c + a * s, inside)
    if SIZE > 2 * PAIRS:
        rest = 2 * PAIRS + tl.arange(0, COLUMNS)[None, :]
        copied = (row < rows) & (rest < SIZE)
        tl.store(out + rest, tl.load(x + rest, copied), copied)


@torch.library.custom_op("megazero::rope", mutates_args=())
def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: float) -> Tensor:
    batch, length, heads, size = x.shape
    pairs, rows, columns = cos.shape[-1], batch * length * heads, triton.next_power_of_2(size)
    x, out = unit_stride(x), x.new_empty(x.shape)
    cos, sin = (unit_stride(table).expand(batch, length, pairs) for table in (cos, sin))
    tile_rows = max(1, TILE // columns)
    launch(
        _rope,
        x.device,
        triton.cdiv(rows, tile_rows),
        *(x, x.stride()[:3], cos, cos.stride()[:2], sin, sin.stride()[:2]),
        *(out, rows, length, direction),
        HEADS=heads,
        SIZE=size,
        PAIRS=pairs,
        INTERLEAVED=interleaved,
        ROWS=tile_rows,
        PAIR_COLUMNS=triton.next_power_of_2(max(1, pairs)),
        COLUMNS=columns,
    )
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.interleaved, ctx.direction = inputs
    ctx.save_for_backward(cos, sin)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin = ctx.saved_tensors
    return _rotate(grad, cos, sin, ctx.interleaved, -ctx.direction), None, None, None, None


_rotate.register_fake(lambda x, *_: x.new_empty(x.shape))
_rotate.register_autograd(_gradients, setup_context=_save)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return _rotate(x, cos, sin, interleaved, 1.0)
