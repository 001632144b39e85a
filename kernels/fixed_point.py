"""Adds fp32 values to sums that are kept as integers, in PyTorch."""

from torch import Tensor

_CPU_BLOCK = 2**16  # Elements. On the CPU a block stays in the cache between its passes.
_DEVICE_BLOCK = 2**26  # Elsewhere the blocks only bound the temporaries.


def block_elements(x: Tensor) -> int:
    return _CPU_BLOCK if x.is_cpu else _DEVICE_BLOCK


def add_fixed_point(total: Tensor, x: Tensor, scale: float, limit: float, overflow: Tensor) -> None:
    size = block_elements(x)
    step, dim = (size, 1) if len(x) == 1 else (max(1, size // x.shape[1]), 0)
    for sums, values in zip(total.split(step, dim), x.split(step, dim), strict=True):
        scaled = values * scale
        overflow |= ~(scaled.abs().amax() < limit)  # NaN fails the comparison too.
        sums += scaled.round_().long()
