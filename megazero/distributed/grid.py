"""The rank grid: arithmetic alone, over the axes of `config/axes.py`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from megazero.config.axes import AXES, order_problem, parse_order
from megazero.errors import UsageError


@dataclass(frozen=True)
class RankGrid:
    sizes: Mapping[str, int]  # By axis; the first varies fastest.

    @classmethod
    def ordered(cls, order: str, **sizes: int) -> "RankGrid":
        """`order` is written as "tp-dp-pp". An axis without a size has one rank."""
        if problem := order_problem(order):
            raise UsageError(f"the order {order!r} {problem}")
        return cls({axis: sizes.get(axis, 1) for axis in parse_order(order)})

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    def size_along(self, *axes: str) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def coordinates(self, rank: int) -> dict[str, int]:
        return {axis: rank // self.stride(axis) % size for axis, size in self.sizes.items()}

    def lines(self, *axes: str) -> list[list[int]]:
        """Every set of ranks that differ only along `axes`, each in ascending order."""
        offsets = self._ranks_along(axes)
        firsts = self._ranks_along(self.sizes.keys() - axes)
        return [[first + offset for offset in offsets] for first in firsts]

    def describe(self, rank: int) -> str:
        place = self.coordinates(rank)
        shown = (axis.name for axis in AXES if not axis.optional or self.sizes[axis.name] > 1)
        return f"rank {rank} ({', '.join(f'{axis} {place[axis]}' for axis in shown)})"

    def stride(self, axis: str) -> int:
        names = list(self.sizes)
        return self.size_along(*names[: names.index(axis)])

    def _ranks_along(self, axes: Iterable[str]) -> list[int]:
        """Those whose other coordinates are zero, in ascending order."""
        ranks = [0]
        for stride, size in sorted((self.stride(axis), self.sizes[axis]) for axis in axes):
            ranks = [rank + index * stride for index in range(size) for rank in ranks]
        return ranks
