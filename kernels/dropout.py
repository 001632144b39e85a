"""Dropout masks as a function of coordinates, and bias + dropout + add in PyTorch."""

import torch
from torch import Tensor

from megazero.kernels.bias import add_bias
from megazero.sharding.randomness import MIX_FIRST, MIX_SECOND, mix, wrapping

COLUMN_STEP = 0x9E3779B9 - 2**32  # 2^32 over the golden ratio, as a signed integer


def drop_threshold(dropout: float) -> int:
    """The int32 that this share of all int32 values lies below."""
    return min(round(dropout * 2**32), 2**32 - 1) - 2**31


@wrapping
def dropped(row_keys: Tensor, columns: int, dropout: float, first: int = 0) -> Tensor:
    """bool [..., columns]: which elements of each row go, from column `first` on.

    The keys are already well mixed. This is the part of the hash that attention pays for each
    score, so it is as short as its statistical tests allow: the comparison reads the high bits,
    which the last product mixes best.
    """
    column = torch.arange(first, first + columns, dtype=torch.int32, device=row_keys.device)
    bits = (row_keys.unsqueeze(-1) ^ (column * COLUMN_STEP)).mul_(MIX_FIRST)
    return bits.bitwise_xor_(bits >> 16).mul_(MIX_SECOND) < drop_threshold(dropout)


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: float, seeds: Tensor | None
) -> Tensor:
    x = add_bias(x, bias)
    if dropout == 0:
        return x if residual is None else residual + x
    assert seeds is not None
    x = torch.where(dropped(mix(seeds), x.shape[-1], dropout), 0, x)
    scale = 1 / (1 - dropout)
    return x * scale if residual is None else torch.add(residual, x, alpha=scale)
