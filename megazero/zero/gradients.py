"""A unit's fp32 gradient: the unsharded buffer that backward fills, and this rank's shard."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megazero.distributed.group import Group
from megazero.distributed.work import Work
from megazero.sharding.parameter import ShardedParam
from megazero.zero.buffer_pool import BufferPool
from megazero.zero.flat import FlatLayout


class FlatGrads:
    """Below stage 2 one `persistent` buffer collects the whole step, and is reduced in place.

    Otherwise each `open` takes a new buffer, which its reduction then owns and frees. So backward
    can never refill a buffer that is still in flight.
    """

    dtype = torch.float32

    def __init__(
        self,
        sharded_params: Sequence[ShardedParam],
        layout: FlatLayout,
        group: Group,
        replicas: Group,
        pool: BufferPool,
        *,
        persistent: bool,
    ) -> None:
        self.persistent = persistent
        self.reduced = False  # Whether `shard` has any of this step's gradient.
        self.summed_over_replicas = False
        self._sharded_params = sharded_params
        self._layout = layout
        self._group = group
        self._replicas = replicas
        self._pool = pool
        self._storage = torch.zeros(
            layout.size if persistent else layout.shard_size,
            dtype=self.dtype,
            device=pool.device,
        )
        self.shard = layout.shard_of(self._storage) if persistent else self._storage
        self._unsharded: Tensor | None = None

    @property
    def is_open(self) -> bool:
        return self._unsharded is not None

    def open(self) -> None:
        """Attach a `main_grad` to each parameter."""
        if self._unsharded is not None:
            return
        reuse = self.persistent and not self.reduced
        self._unsharded = (
            self._storage if reuse else self._pool.empty(self._layout.size, self.dtype)
        )
        self._attach(self._unsharded)

    def start_reduce(self) -> Work:
        """Add all ranks' open gradients into the shards; a rank with none adds zeros.

        A unit's reductions must be awaited in the order in which they were started.
        """
        self.open()
        self._zero_unwritten()
        unsharded = self._close()
        if not self.reduced:
            self.reduced = True
            return self._group.start_reduce_scatter(self.shard, unsharded)
        own = self._layout.shard_of(unsharded)
        return self._group.start_reduce_scatter(own, unsharded).then(lambda: self._add(own))

    def start_replica_sum(self) -> Work:
        """Sum the shard over the ranks that hold the same one."""
        self.summed_over_replicas = True
        return self._replicas.start_all_reduce(self.shard)

    def clear(self) -> None:
        self.reduced = self.summed_over_replicas = False
        if self.is_open:
            self._close()

    def _add(self, more: Tensor) -> None:
        # Once the replicas are summed, only one of them may carry that into the next sum.
        if self.summed_over_replicas and self._replicas.rank > 0:
            self.shard.copy_(more)
        else:
            self.shard.add_(more)
        self.summed_over_replicas = False

    def _close(self) -> Tensor:
        unsharded, self._unsharded = self._unsharded, None
        assert unsharded is not None
        self._detach()
        return unsharded

    def _attach(self, unsharded: Tensor) -> None:
        for sharded, view in zip(self._sharded_params, self._layout.views(unsharded), strict=True):
            sharded.main_grad, sharded.written = view, False

    def _zero_unwritten(self) -> None:
        for sharded in self._sharded_params:
            assert sharded.main_grad is not None
            if not sharded.written:
                sharded.main_grad.zero_()

    def _detach(self) -> None:
        for sharded in self._sharded_params:
            sharded.main_grad = None
