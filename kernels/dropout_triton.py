"""The dropout hash, and bias + dropout + add, in Triton. The backward recomputes the mask."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megazero.kernels import dropout as reference
from megazero.kernels.launch import (
    column_sums_for,
    dense,
    launch_tiles,
    load_wide,
    store_column_sums,
    tile,
)
from megazero.kernels.opaque import opaque
from megazero.sharding import randomness

MIX_FIRST = tl.constexpr(randomness.MIX_FIRST)
MIX_SECOND = tl.constexpr(randomness.MIX_SECOND)
COLUMN_STEP = tl.constexpr(reference.COLUMN_STEP)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIX_SECOND
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def dropped(row_keys: tl.tensor, columns: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    bits = (row_keys ^ (columns * COLUMN_STEP)) * MIX_FIRST
    return (bits ^ (bits >> 16)) * MIX_SECOND < threshold


@triton.jit
def _bias_dropout_add(
    rows: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    seeds: tl.tensor,
    out: tl.tensor,
    column_sums: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
) -> None:
    """Also the backward: the same mask on the gradient, and its column sums for the bias."""
    row, column, inside = tile(rows, width)
    offsets = row * width + column
    y = load_wide(x + offsets, inside)
    if bias is not None:
        y += load_wide(bias + column, column < width)
    if seeds is not None:
        keys = mix(tl.load(seeds + row, row < rows, other=0))
        y = tl.where(dropped(keys, column.to(tl.int32), threshold), 0.0, y * scale)
    if residual is not None:
        y += load_wide(residual + offsets, inside)
    if out is not None:
        tl.store(out + offsets, y, inside)
    if column_sums is not None:
        store_column_sums(column_sums, y, column, width)


def _rate(dropout: float) -> tuple[int, float]:
    return reference.drop_threshold(dropout), 1 / (1 - dropout)


@opaque("bias_dropout_add", lambda x, *_: x.new_empty(x.shape))
def _forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: float, seeds: Tensor | None
) -> Tensor:
    out = x.new_empty(x.shape)
    inputs = dense(x, bias, residual, seeds)
    launch_tiles(_bias_dropout_add, x, *inputs, out, None, *_rate(dropout))
    return out


def _gradient_buffers(
    grad: Tensor, dropout: float, seeds: Tensor | None, biased: bool
) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so what is not needed is empty."""
    grad_x = grad.new_empty(0 if seeds is None else grad.shape)
    return grad_x, column_sums_for(grad) if biased else grad.new_empty(0)


@opaque("bias_dropout_add_backward", _gradient_buffers)
def _backward(
    grad: Tensor, dropout: float, seeds: Tensor | None, biased: bool
) -> tuple[Tensor, Tensor]:
    grad_x, sums = _gradient_buffers(grad, dropout, seeds, biased)
    inputs = dense(grad, None, None, seeds)
    outputs = None if seeds is None else grad_x, sums if biased else None
    launch_tiles(_bias_dropout_add, grad, *inputs, *outputs, *_rate(dropout))
    return grad_x, sums


class _BiasDropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        dropout: float,
        seeds: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(seeds)
        ctx.dropout, ctx.biased, ctx.added = dropout, bias is not None, residual is not None
        return _forward(x, bias, residual, dropout, seeds)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (seeds,) = ctx.saved_tensors
        masked, sums = _backward(grad, ctx.dropout, seeds, ctx.biased)
        grad_x, grad_bias = grad if seeds is None else masked, sums.sum(0) if ctx.biased else None
        return grad_x, grad_bias, grad if ctx.added else None, None, None


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: float, seeds: Tensor | None
) -> Tensor:
    if dropout == 0 and bias is None:
        return x if residual is None else residual + x
    return _BiasDropoutAdd.apply(x, bias, residual, dropout, seeds if dropout else None)
