"""RMSNorm and LayerNorm with the residual add, in Triton. A program holds whole rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megazero.kernels.launch import dense, launch, load_wide, program, rows_and_width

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
    out: tl.tensor,
    total: tl.tensor,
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
    grad_total: tl.tensor,
    grad_x: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    BIASED: tl.constexpr,
    RMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The statistics are recomputed from the row, which has to be read anyway."""
    column = tl.arange(0, COLUMNS)[None, :]
    gain = load_wide(weight + column, column < width)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    stride = tl.num_programs(0) * ROWS
    for turn in range(tl.cdiv(rows - program() * ROWS, stride)):
        row = tl.cast(turn, tl.int64) * stride + program() * ROWS + tl.arange(0, ROWS)[:, None]
        offsets, inside = row * width + column, (row < rows) & (column < width)
        z, g = load_wide(x + offsets, inside), load_wide(grad + offsets, inside)
        if grad_total is not None:
            bypass = tl.load(
                grad_total + offsets, inside
            )  # Early, to be in flight with the others.
        unit, scale = _standardized(z, inside, width, epsilon, RMS)
        grad_weight += tl.where(inside, g * unit, 0.0)
        grad_bias += g
        g *= gain
        through = unit * tl.sum(g * unit, 1)[:, None]
        if not RMS:
            through += tl.sum(g, 1)[:, None]
        g = (g - through / width) * scale
        if grad_total is not None:
            g += bypass.to(tl.float32)
        tl.store(grad_x + offsets, g, inside)
    own = sums + program() * (1 + BIASED) * width + column
    tl.store(own, tl.sum(grad_weight, 0)[None, :], column < width)
    if BIASED:
        tl.store(own + width, tl.sum(grad_bias, 0)[None, :], column < width)


def _tiling(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    rows = max(1, SMALLEST_TILE // columns)
    # 16 elements a thread, up to the 1,024 threads that 16 of AMD's warps have.
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(16, rows * columns // 512)}


def _output_buffers(x: Tensor, residual: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0 if residual is None else x.shape)


@torch.library.custom_op("megazero::add_norm", mutates_args=())
def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    rms: bool,
) -> tuple[Tensor, Tensor]:
    out, total = _output_buffers(x, residual)
    rows, width = rows_and_width(x)
    tiling = _tiling(width)
    tensors = *map(dense, (x, residual, weight, bias)), out, None if residual is None else total
    programs = triton.cdiv(rows, tiling["ROWS"])
    launch(_norm_forward, x.device, programs, *tensors, rows, width, epsilon, RMS=rms, **tiling)
    return out, total


@torch.library.custom_op("megazero::add_norm_backward", mutates_args=())
def _backward(
    x: Tensor,
    weight: Tensor,
    biased: bool,
    grad: Tensor,
    grad_total: Tensor | None,
    epsilon: float,
    rms: bool,
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and those of the weight and the bias stacked."""
    rows, width = rows_and_width(x)
    tiling = _tiling(width)
    programs = min(BACKWARD_PROGRAMS, triton.cdiv(rows, tiling["ROWS"]))
    grad_x = x.new_empty(x.shape)
    sums = x.new_empty((programs, 1 + biased, width), dtype=torch.float32)
    arguments = *map(dense, (x, weight, grad, grad_total)), grad_x, sums, rows, width, epsilon
    launch(_norm_backward, x.device, programs, *arguments, BIASED=int(biased), RMS=rms, **tiling)
    return grad_x, sums.sum(0)


@_backward.register_fake
def _(x: Tensor, weight: Tensor, biased: bool, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((1 + biased, x.shape[-1]), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, bias, ctx.epsilon, ctx.rms = inputs
    ctx.added, ctx.biased = residual is not None, bias is not None
    ctx.save_for_backward(output[1] if ctx.added else x, weight)


def _gradients(ctx: Any, grad: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    bypass = grad_total if ctx.added else None
    grad_x, sums = _backward(x, weight, ctx.biased, grad, bypass, ctx.epsilon, ctx.rms)
    sums = sums.to(weight.dtype)
    grad_bias = sums[1] if ctx.biased else None
    return grad_x, grad_x if ctx.added else None, sums[0], grad_bias, None, None


_forward.register_fake(_output_buffers)
_forward.register_autograd(_gradients, setup_context=_save)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool) -> Tensor:
    return _forward(x, None, weight, bias, epsilon, rms)[0]


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool
) -> tuple[Tensor, Tensor]:
    return _forward(x, residual, weight, bias, epsilon, rms)
