"""The norm and the fingerprint of a step's integer gradient.

Both are integer sums over elements, so it does not matter which rank holds which.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from megazero.kernels.fixed_point import block_elements
from megazero.sharding.boxes import Box, LocalChunk
from megazero.sharding.randomness import derive
from megazero.zero.fixed_point import FixedPointGrads
from megazero.zero.param_group import FlatParamGroup
from megazero.zero.state import ShardedState

# For the norm, a parameter's elements are rounded to this many bits of its largest. A square is
# then summed in two halves, each of which int64 can add 2^33 times.
_BITS = 30


@dataclass(frozen=True)
class Fingerprint:
    whole: str
    layers: dict[str, str]  # From the input to the output.


class _Block(NamedTuple):
    """Elements that this rank owns."""

    number: int  # Of the parameter, in the whole model.
    integers: Tensor
    factors: list[Tensor]  # For each dimension, an odd hash of each index in the logical tensor.


class GradientTotals:
    """A `GradientNorm`. `layer_of` lists the whole model's parameters, alike in every layout."""

    def __init__(self, state: ShardedState, layer_of: Mapping[str, str]) -> None:
        self._state, self._layer_of = state, layer_of
        self._world = state.placement.topology.world
        self._numbers = {name: number for number, name in enumerate(layer_of)}
        device = state.placement.topology.device
        # By parameter: its largest element, and whether a term has left the integers' range.
        self._extremes = torch.zeros(2, len(layer_of), dtype=torch.int64, device=device)
        self._squares = torch.zeros(len(layer_of), dtype=torch.float64, device=device)
        self._hashes = torch.zeros_like(self._extremes[0])

    def overflow_of(self, name: str) -> Tensor:
        """The int64 scalar to set to 1. The step is then skipped."""
        return self._extremes[1, self._numbers[name]]

    def measure(self, step: float) -> None:
        """Collective, once the integers are summed. Each counts multiples of `step`."""
        peaks, overflows = self._extremes
        for number, integers, _ in self._blocks:
            torch.maximum(peaks[number], integers.abs().amax(), out=peaks[number])
        self._world.all_reduce(self._extremes, "max")
        shifts = (torch.frexp(peaks.double()).exponent - _BITS).clamp_(min=0).long()
        units = torch.ones_like(shifts) << shifts
        halves, sums = units >> 1, peaks.new_zeros(len(peaks), 3)
        for number, integers, factors in self._blocks:
            squares = (integers + halves[number]).bitwise_right_shift_(shifts[number]).square_()
            high, low = (squares >> _BITS).sum(), squares.bitwise_and_(2**_BITS - 1).sum()
            sums[number] += torch.stack([high, low, _hash(integers, factors)])
        self._world.all_reduce(sums)
        high, low, hashes = sums.unbind(1)
        total = (high.double() * 2**_BITS + low.double()) * (units.double() * step).square()
        self._squares = total.masked_fill_(overflows > 0, torch.nan)
        # After an overflow the integers mean nothing.
        self._hashes = hashes.masked_fill(overflows > 0, -1).to("cpu", non_blocking=True)
        self._extremes.zero_()

    def own_squares(self, units: Sequence[FlatParamGroup]) -> Tensor:
        total = self._squares.sum(0, keepdim=True)
        return total if self._world.rank == 0 else total.zero_()

    def squares_by_name(self) -> dict[str, float]:
        return dict(zip(self._numbers, self._squares.tolist(), strict=True))

    def fingerprint(self) -> Fingerprint:
        """Of the last step, once the host has waited for the device, as the optimizer does."""
        hashes, by_layer = self._hashes.tolist(), defaultdict(list)
        for layer, own in zip(self._layer_of.values(), hashes, strict=True):
            by_layer[layer].append(own)
        return Fingerprint(_hex(hashes, 8), {name: _hex(x, 4) for name, x in by_layer.items()})

    @cached_property
    def _blocks(self) -> list[_Block]:
        blocks: list[_Block] = []
        for unit in (unit for unit in self._state.units if unit.trainable):
            assert isinstance(unit.gradients, FixedPointGrads)
            for chunk in self._state.owned(unit, unit.gradients.integers):
                blocks += _blocks_of(self._numbers[chunk.spec.name], chunk)
        return blocks


def _blocks_of(number: int, chunk: LocalChunk) -> Iterator[_Block]:
    box, view = (chunk.box, chunk.view) if chunk.box.shape else (Box((0,), (1,)), chunk.view[None])
    rows, *others = (
        derive(torch.full((), dim, dtype=torch.int32), torch.arange(own.start, own.stop))
        .bitwise_or_(1)
        .to(view.device, torch.int64)
        for dim, own in enumerate(box.slices)
    )
    height = max(1, block_elements(view) // view[0].numel())
    for integers, own_rows in zip(view.split(height), rows.split(height), strict=True):
        yield _Block(number, integers, [own_rows, *others])


def _hash(integers: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """The sum, modulo 2^64, of each element times an odd number: any one change shows."""
    for factor in reversed(factors):
        integers = (integers * factor).sum(-1)
    return integers


def _hex(hashes: list[int], size: int) -> str:
    return hashlib.blake2b(repr(hashes).encode(), digest_size=size).hexdigest()
