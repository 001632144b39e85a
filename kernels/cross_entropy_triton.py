"""The two halves of a vocabulary-parallel cross-entropy in Triton: a read, then a read and a write.

Loads are masked by the padded width rather than by the real columns: a mask that ends at an odd
column would stop them from being vectorized.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megazero.kernels.launch import launch, load_wide, program, unit_stride

WIDEST_BLOCK = 4096


@triton.jit
def _logit_statistics(
    logits: tl.tensor,
    targets: tl.tensor,
    statistics: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = program()
    logits += row * stride
    peak = tl.full((), -1e38, tl.float32)  # Finite, so that -inf less the peak is not NaN.
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, columns, BLOCK):
        column = first + tl.arange(0, BLOCK)
        z = tl.where(column < columns, load_wide(logits + column, column < width), -float("inf"))
        higher = tl.maximum(peak, tl.max(z, 0))
        totals = totals * tl.exp(peak - higher) + tl.exp(z - higher)
        peak = higher
    tl.store(statistics + row, peak + tl.log(tl.sum(totals, 0)))
    target = tl.load(targets + row)
    target_logit = load_wide(logits + target, (target >= 0) & (target < columns))
    tl.store(statistics + tl.num_programs(0) + row, target_logit)


@triton.jit
def _logit_gradients(
    logits: tl.tensor,
    targets: tl.tensor,
    log_sum_exp: tl.tensor,
    weights: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    across = tl.cdiv(width, BLOCK)
    row, column = program() // across, program() % across * BLOCK + tl.arange(0, BLOCK)
    logits += row * stride + column
    probability = tl.exp(load_wide(logits, column < width) - tl.load(log_sum_exp + row))
    error = tl.where(column == tl.load(targets + row), probability - 1, probability)
    grad = tl.where(column < columns, error * tl.load(weights + row), 0.0)
    tl.store(logits, grad, column < width)


def _block(logits: Tensor) -> int:
    return min(WIDEST_BLOCK, triton.next_power_of_2(logits.shape[1]))


def _statistics_buffer(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty((2, logits.shape[0]), dtype=torch.float32)


@torch.library.custom_op("megazero::logit_statistics", mutates_args=())
def _statistics(logits: Tensor, targets: Tensor, columns: int) -> Tensor:
    logits, statistics = unit_stride(logits), _statistics_buffer(logits)
    rows, width = logits.shape
    arguments = logits, targets.contiguous(), statistics, logits.stride(0), width, columns
    launch(_logit_statistics, logits.device, rows, *arguments, BLOCK=_block(logits), num_warps=8)
    return statistics


@torch.library.custom_op("megazero::logit_gradients", mutates_args=("logits",))
def _gradients(
    logits: Tensor, targets: Tensor, columns: int, log_sum_exp: Tensor, weights: Tensor
) -> None:
    target = unit_stride(logits)
    (rows, width), block = logits.shape, _block(logits)
    per_row = (x.contiguous() for x in (targets, log_sum_exp, weights))
    arguments = target, *per_row, target.stride(0), width, columns
    programs = rows * triton.cdiv(width, block)
    launch(_logit_gradients, logits.device, programs, *arguments, BLOCK=block, num_warps=8)
    if target is not logits:
        logits.copy_(target)


_statistics.register_fake(_statistics_buffer)


def logit_statistics(logits: Tensor, targets: Tensor, columns: int) -> Tensor:
    return _statistics(logits, targets, columns)


def logit_gradients(
    logits: Tensor, targets: Tensor, columns: int, log_sum_exp: Tensor, weights: Tensor
) -> None:
    _gradients(logits, targets, columns, log_sum_exp, weights)
