"""The gradient's global norm, of which each rank computes a share."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from megazero.kernels.interface import Kernels
from megazero.zero.param_group import FlatParamGroup
from megazero.zero.replicated import ranges_of
from megazero.zero.state import ShardedState


class GradientNorm(Protocol):
    def own_squares(self, units: Sequence[FlatParamGroup]) -> Tensor:
        """fp64 [1]. The world's values add up to the squared norm of the finished gradient."""

    def squares_by_name(self) -> dict[str, float]:
        """Collective. Each parameter's part of that, in the last step."""


class ShardNorm:
    """Each rank sums the squares of the elements that it owns."""

    def __init__(self, state: ShardedState, kernels: Kernels) -> None:
        self._topology, self._kernels = state.placement.topology, kernels
        self._counted = {unit: state.replicated.counted(unit) for unit in state.units}
        self._squares: dict[FlatParamGroup, Tensor] = {}

    def own_squares(self, units: Sequence[FlatParamGroup]) -> Tensor:
        self._squares = {
            unit: self._kernels.sum_squares(unit.gradients.shard, ranges_of(self._counted[unit]))
            for unit in units
            if self._counted[unit]
        }
        zero = torch.zeros(1, dtype=torch.float32, device=self._topology.device)
        return torch.cat([zero, *self._squares.values()]).sum(0, keepdim=True, dtype=torch.float64)

    def squares_by_name(self) -> dict[str, float]:
        ours: Counter[str] = Counter()
        for unit, squares in self._squares.items():
            for shard_range, square in zip(self._counted[unit], squares.tolist(), strict=True):
                ours[unit.sharded_params[shard_range.index].spec.name] += square
        total: Counter[str] = Counter()
        for theirs in self._topology.world.all_gather_object(ours):
            total.update(theirs)
        return dict(total)
