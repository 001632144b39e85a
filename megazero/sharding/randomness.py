"""Randomness as a function of coordinates. There is no generator to save or to get out of step."""

import hashlib

import torch
from torch import Tensor

# The multipliers of the 32-bit mixer "lowbias32", as signed integers.
MIX_FIRST = 0x7FEB352D
MIX_SECOND = 0x846CA68B - 2**32


def digest(*coordinates: int | str, bits: int = 32) -> int:
    """A signed hash that is the same in every process, unlike `hash`."""
    hashed = hashlib.blake2b(repr(coordinates).encode(), digest_size=bits // 8)
    return int.from_bytes(hashed.digest(), "little", signed=True)


def mix(x: Tensor) -> Tensor:
    """Scramble int32 values, one to one. The masks make the shifts logical."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIX_SECOND
    return x ^ ((x >> 16) & 0xFFFF)


def derive(seeds: Tensor, coordinates: Tensor) -> Tensor:
    """Independent int32 seeds, one for each pair that the arguments broadcast to."""
    return mix(seeds + mix(coordinates.to(torch.int32) + 1))
