"""Rotary position embeddings (Su et al., 2021): the table of angles."""

import math

import torch
from torch import Tensor

from megazero.config.rope import RopeScaling


def rotary_table(
    size: int, base: float, scaling: RopeScaling | None, length: int
) -> tuple[Tensor, Tensor]:
    """cos and sin, fp32 [length, size / 2]. The angles are fp64: late positions need the digits."""
    frequencies = base ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    if scaling:
        kept = _unscaled_share(frequencies, base, scaling)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = torch.outer(torch.arange(length, dtype=torch.float64), frequencies)
    magnitude = scaling.magnitude if scaling else 1.0
    return (magnitude * angles.cos()).float(), (magnitude * angles.sin()).float()


def _unscaled_share(frequencies: Tensor, base: float, scaling: RopeScaling) -> Tensor:
    """For each pair of channels: 1 if it keeps its frequency, 0 if that is divided in full."""
    seldom, often = scaling.low_frequency_factor, scaling.high_frequency_factor
    if scaling.kind == "linear":
        return torch.zeros_like(frequencies)
    if scaling.kind == "llama3":  # It blends by the number of turns.
        turns = scaling.original_length * frequencies / (2 * math.pi)
        return ((turns - seldom) / (often - seldom)).clamp(0, 1)
    # YaRN (Peng et al., 2023) blends by the pair's index, between those with that many turns.
    pairs = len(frequencies)
    first, last = (
        pairs * math.log(scaling.original_length / (2 * math.pi * turns), base)
        for turns in (often, seldom)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    index = torch.arange(pairs, dtype=torch.float64)
    return 1 - ((index - first) / (last - first or 1e-3)).clamp(0, 1)
