"""Sums of floating-point numbers that are the same in any order."""

import torch
from torch import Tensor

# Each limb is a multiple of one of these, and 30 bits long. That leaves fp64 room to add 2^23 of
# them without rounding. What lies below the last is dropped.
_STEPS = (2.0**20, 2.0**-10, 2.0**-40, 2.0**-70)


def to_limbs(values: Tensor) -> Tensor:
    """fp64 [...] -> [..., limbs]. A value that is not finite gives NaN."""
    limbs = []
    for step in _STEPS:
        limbs.append((values / step).round_().mul_(step))
        values = values - limbs[-1]
    return torch.stack(limbs, dim=-1)


def from_limbs(sums: Tensor) -> Tensor:
    """The smallest are added first."""
    total, *larger = reversed(sums.unbind(-1))
    return sum(larger, total)
