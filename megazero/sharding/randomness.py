"""Randomness as a function of coordinates. There is no generator to save or to get out of step."""

import functools
import hashlib
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

P = ParamSpec("P")

# The multipliers of the 32-bit mixer "lowbias32", as signed integers.
MIX_FIRST = 0x7FEB352D
MIX_SECOND = 0x846CA68B - 2**32


def digest(*coordinates: int | str, bits: int = 32) -> int:
    """A signed hash that is the same in every process, unlike `hash`."""
    hashed = hashlib.blake2b(repr(coordinates).encode(), digest_size=bits // 8)
    return int.from_bytes(hashed.digest(), "little", signed=True)


def wrapping(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Keep a hash away from torch.compile, whose code need not wrap around on overflow.

    Compiled, it would give other dropout masks than eager mode does, in silence.
    """
    name = f"megazero::{function.__name__}"
    operator = torch.library.custom_op(name, function, mutates_args=())
    operator.register_fake(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return (operator if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


@wrapping
def mix(x: Tensor) -> Tensor:
    """Scramble int32 values, one to one. The masks make the shifts logical."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIX_SECOND
    return x ^ ((x >> 16) & 0xFFFF)


def derive(seeds: Tensor, coordinates: Tensor) -> Tensor:
    """Independent int32 seeds, one for each pair that the arguments broadcast to."""
    return mix(seeds + mix(coordinates.to(torch.int32) + 1))
