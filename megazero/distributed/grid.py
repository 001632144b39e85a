"""The rank grid: arithmetic alone, over the axes of `config/axes.py`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from megazero.config.axes import (
    AXES,
    EXPERT,
    EXPERT_DATA,
    experts_vary_first,
    order_problem,
    parse_order,
    zero_axes,
)
from megazero.errors import UsageError

_CUTS = {EXPERT, EXPERT_DATA}


@dataclass(frozen=True)
class RankGrid:
    sizes: Mapping[str, int]  # By axis; the first varies fastest.
    expert: int = 1  # The size of the axis EXPERT, which is not among `sizes`: see config/axes.py.
    experts_first: bool = True  # It varies faster than EXPERT_DATA.

    @classmethod
    def ordered(cls, order: str, *, expert: int = 1, **sizes: int) -> "RankGrid":
        """`order` is written as "tp-dp-pp". An axis without a size has one rank."""
        if problem := order_problem(order):
            raise UsageError(f"the order {order!r} {problem}")
        ordered = {axis: sizes.get(axis, 1) for axis in parse_order(order)}
        grid = cls(ordered, expert, experts_vary_first(order))
        if expert < 1 or grid.size_along(*zero_axes()) % expert:
            raise UsageError(
                f"expert {expert} does not divide the data x context ranks of {ordered}"
            )
        return grid

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    def size_along(self, *axes: str) -> int:
        return math.prod(
            len(self._cut(axis)[0]) if axis in _CUTS else self.sizes[axis] for axis in axes
        )

    def coordinates(self, rank: int) -> dict[str, int]:
        return {axis: rank // self.stride(axis) % size for axis, size in self.sizes.items()}

    def lines(self, *axes: str) -> list[list[int]]:
        """Every set of ranks that differ only along `axes`, each in ascending order."""
        whole = [axis for axis in axes if axis not in _CUTS]
        parts, fixed = [self._ranks_along(whole)], self.sizes.keys() - whole
        if cuts := _CUTS.intersection(axes):
            (axis,) = cuts  # Both together are the ZeRO axes.
            parts = [sorted(a + b for a in parts[0] for b in part) for part in self._cut(axis)]
            fixed -= set(zero_axes())
        firsts = self._ranks_along(fixed)
        return sorted([first + offset for offset in part] for first in firsts for part in parts)

    def describe(self, rank: int) -> str:
        place = self.coordinates(rank)
        shown = (axis.name for axis in AXES if not axis.optional or self.sizes[axis.name] > 1)
        return f"rank {rank} ({', '.join(f'{axis} {place[axis]}' for axis in shown)})"

    def stride(self, axis: str) -> int:
        names = list(self.sizes)
        return self.size_along(*names[: names.index(axis)])

    def _cut(self, axis: str) -> list[list[int]]:
        """The lines along EXPERT or EXPERT_DATA into which rank 0's ZeRO group falls."""
        ranks = self._ranks_along(zero_axes())
        run = self.expert if self.experts_first else len(ranks) // self.expert
        if (axis == EXPERT) == self.experts_first:
            return [ranks[first : first + run] for first in range(0, len(ranks), run)]
        return [ranks[place::run] for place in range(run)]

    def _ranks_along(self, axes: Iterable[str]) -> list[int]:
        """Those whose other coordinates are zero, in ascending order."""
        ranks = [0]
        for stride, size in sorted((self.stride(axis), self.sizes[axis]) for axis in axes):
            ranks = [rank + index * stride for index in range(size) for rank in ranks]
        return ranks
