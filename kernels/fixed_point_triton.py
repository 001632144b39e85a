"""Adds fp32 values to sums that are kept as integers, in one pass of Triton."""

import triton
import triton.language as tl
from torch import Tensor

from megazero.kernels.launch import ceil_div, launch, program

BLOCK = 1024
# From here on, fp32 holds only whole numbers. So adding it, and taking it off again, rounds.
WHOLE = tl.constexpr(2.0**23)


@triton.jit
def _add_fixed_point(
    total: tl.tensor,
    total_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    limit: tl.tensor,
    overflow: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    across = tl.cdiv(width, BLOCK)
    row, column = program() // across, program() % across * BLOCK + tl.arange(0, BLOCK)
    exists, sums = column < width, total + row * total_stride + column
    scaled = tl.load(x + row * x_stride + column, exists, other=0.0) * scale
    fits = tl.abs(scaled) < limit
    size = tl.where(fits, tl.abs(scaled), 0.0)
    rounded = tl.where(size < WHOLE, (size + WHOLE) - WHOLE, size)
    terms = tl.where(scaled < 0, -rounded, rounded).to(tl.int64)
    tl.store(sums, tl.load(sums, exists) + terms, exists)
    # Every program that writes it writes the same value, so this needs no atomic.
    tl.store(overflow, 1, tl.min(fits.to(tl.int32), 0) == 0)


def add_fixed_point(total: Tensor, x: Tensor, scale: float, limit: float, overflow: Tensor) -> None:
    rows, width = x.shape
    arguments = total, total.stride(0), x, x.stride(0), width, scale, limit, overflow
    launch(_add_fixed_point, x.device, rows * ceil_div(width, BLOCK), *arguments, BLOCK=BLOCK)
