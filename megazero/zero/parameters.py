"""A unit's weights in the model's precision: this rank's shard, and the all-gathered buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megazero.distributed.group import Group
from megazero.distributed.work import Work
from megazero.sharding.parameter import ShardedParam, placeholder
from megazero.zero.buffer_pool import BufferPool
from megazero.zero.flat import FlatLayout
from megazero.zero.offload import OffloadStreams


class FlatParams:
    """Below stage 3 the unsharded buffer is `persistent`, and the shard is a slice of it.

    At stage 3 each all-gather fills a new buffer and a release only drops references. So a view
    that somebody kept costs memory, but never shows garbage.
    """

    def __init__(
        self,
        sharded_params: Sequence[ShardedParam],
        layout: FlatLayout,
        group: Group,
        offload: OffloadStreams,
        pool: BufferPool,
        dtype: torch.dtype,
        *,
        persistent: bool,
        offloaded: bool,
    ) -> None:
        self.persistent = persistent
        self.offloaded = offloaded
        self.unsharded: Tensor | None = None
        self._sharded_params = sharded_params
        self._layout = layout
        self._group = group
        self._offload = offload
        self._pool = pool
        self._placeholder = placeholder((), dtype, offload.device)
        self._gathering: Work | None = None
        if persistent:
            self.unsharded = self._placeholder.new_zeros(layout.size)
            self.shard = layout.shard_of(self.unsharded)
        elif offloaded:
            self.shard = offload.zeros(layout.shard_size, dtype)
        else:
            self.shard = self._placeholder.new_zeros(layout.shard_size)

    def start_gather(self) -> None:
        """Does nothing if the unsharded buffer is here or on its way."""
        if self.unsharded is None:
            self.unsharded = self._pool.empty(self._layout.size, self.shard.dtype)
            self._gathering = self._start_all_gather(self.unsharded).then(self._bind)

    def start_serving_gather(self) -> Work:
        """Join an all-gather for the sake of other ranks, and keep nothing of it."""
        return self._start_all_gather(self._pool.empty(self._layout.size, self.shard.dtype))

    def wait(self) -> None:
        gathering, self._gathering = self._gathering, None
        if gathering is not None:
            gathering.wait()

    def release(self) -> None:
        if not self.persistent and self.unsharded is not None:
            self.wait()
            self._unbind()

    def start_param_sync(self) -> None:
        """The shards have changed: all-gather a persistent buffer. Nothing may be in flight."""
        if self.persistent:
            assert self.unsharded is not None
            for sharded in self._sharded_params:
                sharded.casts = {}
            self._gathering = self._group.start_all_gather(self.unsharded, self.shard)

    def bind_params(self) -> None:
        """Point the parameters at this buffer, whatever they held before."""
        if self.persistent:
            self._bind()
        else:
            self._unbind()

    def _start_all_gather(self, unsharded: Tensor) -> Work:
        if not self.offloaded:
            return self._group.start_all_gather(unsharded, self.shard)
        own = self._layout.shard_of(unsharded)
        return self._offload.fetch(
            own, self.shard, lambda: self._group.start_all_gather(unsharded, own)
        )

    def _bind(self) -> None:
        assert self.unsharded is not None
        for sharded, view in zip(
            self._sharded_params, self._layout.views(self.unsharded), strict=True
        ):
            sharded.bind(view)

    def _unbind(self) -> None:
        self.unsharded = None
        for sharded in self._sharded_params:
            sharded.unbind(self._placeholder)
