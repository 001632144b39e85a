"""The gradient norm and AdamW over ranges of flat buffers, in Triton.

A program takes the part of one range that lies in one aligned block of the buffer. All but the
two ends of a range are then whole blocks, which load unmasked and 16 bytes at a time wherever the
range starts.
"""

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megazero.kernels.interface import AdamSettings, Ranges
from megazero.kernels.launch import launch, load_wide, program

ADAM_BLOCK = 2048
NORM_BLOCK = 8192
END_PIECE = tl.constexpr(256)
COEFFICIENTS = tl.constexpr(8)


@functools.lru_cache(maxsize=4096)
def _plan(ranges: Ranges, block: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each program's range, and each range's start, stop, first program and count of programs."""
    start, stop = torch.tensor(ranges, dtype=torch.int64, device="cpu").view(-1, 2).unbind(1)
    counts = torch.where(stop > start, (stop - 1) // block - start // block + 1, 0)
    table = torch.stack([start, stop, counts.cumsum(0) - counts, counts], dim=1)
    return torch.repeat_interleave(counts).int().to(device), table.to(device)


@triton.jit
def _assignment(
    owners: tl.tensor, table: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's range, where its block begins, and the bounds of the range within it."""
    index = tl.load(owners + program())
    start, stop = tl.load(table + 4 * index), tl.load(table + 4 * index + 1)
    first = (start // BLOCK + program() - tl.load(table + 4 * index + 2)) * BLOCK
    return index, first, tl.maximum(start, first), tl.minimum(stop, first + BLOCK)


@triton.jit
def _square_blocks(
    flat: tl.tensor, owners: tl.tensor, table: tl.tensor, partial: tl.tensor, BLOCK: tl.constexpr
) -> None:
    _, first, start, stop = _assignment(owners, table, BLOCK)
    offsets = first + tl.arange(0, BLOCK)
    if stop - start == BLOCK:
        x = tl.load(flat + offsets).to(tl.float32)
        total = tl.sum(x * x, 0)
    else:
        x = load_wide(flat + offsets, (offsets >= start) & (offsets < stop))
        total = tl.sum(x * x, 0)
    tl.store(partial + program(), total)


@triton.jit
def _sum_ranges(partial: tl.tensor, table: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    partial += tl.load(table + 4 * program() + 2)
    count = tl.load(table + 4 * program() + 3)
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        totals += load_wide(partial + offsets, offsets < count)
    tl.store(sums + program(), tl.sum(totals, 0))


def sum_squares(flat: Tensor, ranges: Ranges) -> Tensor:
    device = flat.device
    owners, table = _plan(ranges, NORM_BLOCK, device)
    partial = flat.new_empty(len(owners), dtype=torch.float32)
    sums = flat.new_empty(len(ranges), dtype=torch.float32)
    arguments = flat, owners, table, partial
    launch(_square_blocks, device, len(owners), *arguments, BLOCK=NORM_BLOCK, num_warps=8)
    launch(_sum_ranges, device, len(ranges), partial, table, sums, BLOCK=1024)
    return sums


@triton.jit
def _bias_correction(log_beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """1 - beta^step, which cancels too much for fp32 in the first steps."""
    return (1 - tl.exp(log_beta.to(tl.float64) * step.to(tl.float64))).to(tl.float32)


@triton.jit
def _update(
    buffers: tl.tensor, half: tl.tensor, offsets: tl.tensor, mask: tl.tensor, scalars: tl.tensor
) -> None:
    master, grad, exp_avg, exp_avg_sq = buffers
    own, step, grad_divisor = scalars
    weight, g = tl.load(master + offsets, mask), tl.load(grad + offsets, mask).to(tl.float32)
    mean, square = tl.load(exp_avg + offsets, mask), tl.load(exp_avg_sq + offsets, mask)
    # Worked out while those loads are in flight.
    decay, rate1, rate2 = tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    step_size = tl.load(own + 4) / _bias_correction(tl.load(own + 5), step)
    correction2, epsilon = tl.rsqrt(_bias_correction(tl.load(own + 6), step)), tl.load(own + 7)
    g *= 1 / grad_divisor
    mean += rate1 * (g - mean)
    square = (1 - rate2) * square + rate2 * g * g
    weight = decay * weight - step_size * mean / (tl.sqrt(square) * correction2 + epsilon)
    tl.store(master + offsets, weight, mask)
    tl.store(exp_avg + offsets, mean, mask)
    tl.store(exp_avg_sq + offsets, square, mask)
    if half is not None:
        tl.store(half + offsets, weight, mask)


@triton.jit
def _adamw(
    buffers: tl.tensor,
    half: tl.tensor,
    owners: tl.tensor,
    table: tl.tensor,
    coefficients: tl.tensor,
    steps: tl.tensor,
    grad_divisor: tl.tensor,
    skip: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, first, start, stop = _assignment(owners, table, BLOCK)
    own = coefficients + COEFFICIENTS * index
    scalars = own, tl.load(steps + index), tl.load(grad_divisor)
    if (tl.load(skip) == 0) & (tl.load(own) != 0):
        if stop - start == BLOCK:
            _update(buffers, half, first + tl.arange(0, BLOCK), None, scalars)
        else:
            # In pieces: the registers of a whole masked block would be reserved for every program.
            for piece in range(start, stop, END_PIECE):
                offsets = piece + tl.arange(0, END_PIECE).to(tl.int64)
                _update(buffers, half, offsets, offsets < stop, scalars)


def _coefficients(own: AdamSettings | None) -> tuple[float, ...]:
    """In the order that the kernel reads them. The first says whether the range is updated."""
    if own is None:
        return (0.0,) * COEFFICIENTS.value
    logs = (math.log(beta) if beta else -math.inf for beta in (own.beta1, own.beta2))
    decay = 1 - own.learning_rate * own.weight_decay
    return 1.0, decay, 1 - own.beta1, 1 - own.beta2, own.learning_rate, *logs, own.epsilon


def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    half: Tensor | None,
    ranges: Ranges,
    settings: Sequence[AdamSettings | None],
    steps: Tensor,
    grad_divisor: Tensor,
    skip: Tensor,
) -> None:
    device = master.device
    owners, table = _plan(ranges, ADAM_BLOCK, device)
    rows = [_coefficients(own) for own in settings]
    # From pinned memory, the copy does not make the host wait.
    pinned = torch.tensor(rows, dtype=torch.float32, device="cpu", pin_memory=master.is_cuda)
    state = (master, grad, exp_avg, exp_avg_sq), half, owners, table
    scalars = pinned.to(device, non_blocking=True), steps.contiguous(), grad_divisor, skip
    launch(_adamw, device, len(owners), *state, *scalars, BLOCK=ADAM_BLOCK, num_warps=8)
