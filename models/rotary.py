"""Rotary position embeddings: the table of angles."""

import math

import torch
from torch import Tensor

from megazero.config.model import ModelConfig


def rotary_table(config: ModelConfig, length: int) -> tuple[Tensor, Tensor]:
    """cos and sin, fp32 [length, pairs]. The angles are fp64: late positions need the digits."""
    exponents = torch.arange(0, config.rotary_size, 2, dtype=torch.float64) / config.rotary_size
    frequencies = config.rotary_base**-exponents
    if scaling := config.rope_scaling:
        # Slow pairs are stretched by the factor, fast ones are left, and those between are blended.
        turns = scaling.original_length * frequencies / (2 * math.pi)
        band = scaling.high_frequency_factor - scaling.low_frequency_factor
        kept = ((turns - scaling.low_frequency_factor) / band).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = torch.outer(torch.arange(length, dtype=torch.float64), frequencies)
    return angles.cos().float(), angles.sin().float()
