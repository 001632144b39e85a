"""RMSNorm and LayerNorm with the residual add, in Triton. A program holds whole rows."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megazero.kernels.launch import (
    ceil_div,
    dense,
    launch,
    load_wide,
    next_power_of_2,
    program,
    rows_and_width,
)
from megazero.kernels.opaque import opaque

SMALLEST_TILE = 2048  # Narrow rows, such as heads, are stacked up to this many elements.
# Each backward program sums the weight's gradient over its rows. This is four for each of an
# H100's multiprocessors, and a constant so that the order of the sum is the same on every card.
BACKWARD_PROGRAMS = 528


@triton.jit
def _standardized(
    z: tl.tensor, inside: tl.tensor, width: tl.tensor, epsilon: tl.tensor, RMS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if not RMS:
        z = tl.where(inside, z - tl.sum(z, 1)[:, None] / width, 0.0)
    scale = tl.rsqrt(tl.sum(z * z, 1)[:, None] / width + epsilon)
    return z * scale, scale


@triton.jit
def _norm_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    next_bias: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    stream: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    RMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = program() * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    offsets, inside = row * width + column, (row < rows) & (column < width)
    z = load_wide(x + offsets, inside)
    if residual is not None:
        # Normalize the sum as it is stored, which is what the backward reads.
        rounded = (z + load_wide(residual + offsets, inside)).to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, inside)
        z = rounded.to(tl.float32)
    if next_bias is not None:
        tl.store(stream + offsets, z + load_wide(next_bias + column, column < width), inside)
    elif stream is not None:
        tl.store(stream + offsets, z, inside)
    y, _ = _standardized(z, inside, width, epsilon, RMS)
    y *= load_wide(weight + column, column < width)
    if bias is not None:
        y += load_wide(bias + column, column < width)
    tl.store(out + offsets, y, inside)


@triton.jit
def _norm_backward(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    grad_stream: tl.tensor,
    grad_x: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    BIASED: tl.constexpr,
    NEXT_BIASED: tl.constexpr,
    RMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The statistics are recomputed from the row, which has to be read anyway."""
    column = tl.arange(0, COLUMNS)[None, :]
    gain = load_wide(weight + column, column < width)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_next_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    stride = tl.num_programs(0) * ROWS
    for turn in range(tl.cdiv(rows - program() * ROWS, stride)):
        row = tl.cast(turn, tl.int64) * stride + program() * ROWS + tl.arange(0, ROWS)[:, None]
        offsets, inside = row * width + column, (row < rows) & (column < width)
        z, g = load_wide(x + offsets, inside), load_wide(grad + offsets, inside)
        if grad_stream is not None:  # Early, to be in flight with the others.
            bypass = tl.load(grad_stream + offsets, inside, other=0.0)
        unit, scale = _standardized(z, inside, width, epsilon, RMS)
        grad_weight += tl.where(inside, g * unit, 0.0)
        grad_bias += g
        g *= gain
        through = unit * tl.sum(g * unit, 1)[:, None]
        if not RMS:
            through += tl.sum(g, 1)[:, None]
        g = (g - through / width) * scale
        if grad_stream is not None:
            g += bypass.to(tl.float32)
            grad_next_bias += bypass.to(tl.float32)
        tl.store(grad_x + offsets, g, inside)
    own = sums + program() * (1 + BIASED + NEXT_BIASED) * width + column
    tl.store(own, tl.sum(grad_weight, 0)[None, :], column < width)
    if BIASED:
        tl.store(own + width, tl.sum(grad_bias, 0)[None, :], column < width)
    if NEXT_BIASED:
        tl.store(own + (1 + BIASED) * width, tl.sum(grad_next_bias, 0)[None, :], column < width)


@functools.cache
def _tiling(width: int) -> dict[str, int]:
    columns = next_power_of_2(width)
    rows = max(1, SMALLEST_TILE // columns)
    # 16 elements a thread, up to the 1,024 threads that 16 of AMD's warps have.
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(16, rows * columns // 512)}


def _output_buffers(x: Tensor, residual: Tensor | None, copy: bool, *_: Any) -> list[Tensor]:
    """The norm; then the sum, if there is a residual; then the stream, if it is a copy."""
    return [x.new_empty(x.shape) for _ in range(1 + (residual is not None) + copy)]


@opaque("add_norm", _output_buffers)
def _forward(
    x: Tensor,
    residual: Tensor | None,
    copy: bool,
    weight: Tensor,
    bias: Tensor | None,
    next_bias: Tensor | None,
    epsilon: float,
    rms: bool,
) -> list[Tensor]:
    results = _output_buffers(x, residual, copy)
    rows, width = rows_and_width(x)
    tiling = _tiling(width)
    launch(
        _norm_forward,
        x.device,
        ceil_div(rows, tiling["ROWS"]),
        *dense(x, residual, weight, bias, next_bias),
        *(results[0], None if residual is None else results[1], results[-1] if copy else None),
        *(rows, width, epsilon),
        RMS=rms,
        **tiling,
    )
    return results


def _gradient_shapes(x: Tensor, biased: bool, next_biased: bool, *_: Any) -> tuple[Tensor, Tensor]:
    vectors = 1 + biased + next_biased
    return x.new_empty(x.shape), x.new_empty((vectors, x.shape[-1]), dtype=torch.float32)


@opaque("add_norm_backward", _gradient_shapes)
def _backward(
    x: Tensor,
    biased: bool,
    next_biased: bool,
    weight: Tensor,
    grad: Tensor,
    grad_stream: Tensor | None,
    epsilon: float,
    rms: bool,
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and those of the weight and the biases stacked."""
    rows, width = rows_and_width(x)
    tiling = _tiling(width)
    programs = min(BACKWARD_PROGRAMS, ceil_div(rows, tiling["ROWS"]))
    grad_x = x.new_empty(x.shape)
    sums = x.new_empty((programs, 1 + biased + next_biased, width), dtype=torch.float32)
    launch(
        _norm_backward,
        x.device,
        programs,
        *dense(x, weight, grad, grad_stream),
        *(grad_x, sums, rows, width, epsilon),
        BIASED=int(biased),
        NEXT_BIASED=int(next_biased),
        RMS=rms,
        **tiling,
    )
    return grad_x, sums.sum(0)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon, ctx.rms, ctx.biased = epsilon, rms, bias is not None
        return _forward(x, None, False, weight, bias, None, epsilon, rms)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, sums = _backward(x, ctx.biased, False, weight, grad, None, ctx.epsilon, ctx.rms)
        return grad_x, sums[0], sums[1] if ctx.biased else None, None, None


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        rms: bool,
        next_bias: Tensor | None,
        copy: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.epsilon, ctx.rms, ctx.added = epsilon, rms, residual is not None
        ctx.biased, ctx.next_biased = bias is not None, next_bias is not None
        copy = copy or next_bias is not None
        results = _forward(x, residual, copy, weight, bias, next_bias, epsilon, rms)
        total = x if residual is None else results[1]
        ctx.save_for_backward(total, weight)
        return results[0], results[-1] if copy else total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_stream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, sums = _backward(
            x, ctx.biased, ctx.next_biased, weight, grad, grad_stream, ctx.epsilon, ctx.rms
        )
        grad_residual, grad_bias = grad_x if ctx.added else None, sums[1] if ctx.biased else None
        grad_next_bias = sums[-1] if ctx.next_biased else None
        return grad_x, grad_residual, sums[0], grad_bias, None, None, grad_next_bias, None


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool) -> Tensor:
    return _Norm.apply(x, weight, bias, epsilon, rms)


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    rms: bool,
    next_bias: Tensor | None,
    copy: bool,
) -> tuple[Tensor, Tensor]:
    return _AddNorm.apply(x, residual, weight, bias, epsilon, rms, next_bias, copy)
