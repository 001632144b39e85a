"""The rank grid: arithmetic alone, for any number of named axes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from megazero.errors import UsageError

AXES = {"tp": "tensor", "dp": "data", "pp": "pipeline"}


@dataclass(frozen=True)
class RankGrid:
    sizes: Mapping[str, int]  # By axis; the first varies fastest.

    @classmethod
    def ordered(cls, order: str, **sizes: int) -> "RankGrid":
        """`order` is written as "tp-dp-pp"."""
        if sorted(order.split("-")) != sorted(AXES):
            raise UsageError(f"the order {order!r} must name tp, dp and pp once, as in tp-dp-pp")
        return cls({AXES[short]: sizes[AXES[short]] for short in order.split("-")})

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    def coordinates(self, rank: int) -> dict[str, int]:
        return {axis: rank // self.stride(axis) % size for axis, size in self.sizes.items()}

    def lines(self, axis: str) -> list[list[int]]:
        """Every set of ranks that differ only along `axis`, in the order of that coordinate."""
        stride, size = self.stride(axis), self.sizes[axis]
        firsts = (rank for rank in range(self.size) if rank // stride % size == 0)
        return [[first + index * stride for index in range(size)] for first in firsts]

    def describe(self, rank: int) -> str:
        place = self.coordinates(rank)
        return f"rank {rank} ({', '.join(f'{axis} {place[axis]}' for axis in AXES.values())})"

    def stride(self, axis: str) -> int:
        names = list(self.sizes)
        return math.prod(self.sizes[name] for name in names[: names.index(axis)])
