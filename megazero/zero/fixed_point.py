"""A unit's gradient as int64 multiples of a small step. Such sums are the same in any order."""

import torch
from torch import Tensor

from megazero.kernels.fixed_point import block_elements
from megazero.zero.gradients import FlatGrads


class FixedPointGrads(FlatGrads):
    """Parameters get no `main_grad` from it: `bit_exact/` rounds each sample's into `views`."""

    dtype = torch.int64
    views: list[Tensor]  # By parameter, while it is open.

    @property
    def integers(self) -> Tensor:
        """This rank's shard, until `to_float` overwrites it."""
        return self._layout.shard_of(self._storage) if self.persistent else self._storage

    def to_float(self, step: float) -> None:
        """Make `shard` the fp32 gradient, in the first half of its own memory."""
        integers = self.integers
        self.shard, size = integers.view(torch.float32)[: len(integers)], block_elements(integers)
        # In this order, a block overwrites only integers that have been read.
        for target, source in zip(self.shard.split(size), integers.split(size), strict=True):
            torch.mul(source.float(), step, out=target)

    def clear(self) -> None:
        super().clear()
        self.shard = self.integers

    def _attach(self, unsharded: Tensor) -> None:
        self.views = self._layout.views(unsharded.zero_())

    def _zero_unwritten(self) -> None:
        """All of it started from zero."""

    def _detach(self) -> None:
        self.views = []
