"""A unit's fp32 gradient: the whole that backward fills, and this rank's shard of the sum."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megazero.sharding.slot import Slot
from megazero.topology.group import Group
from megazero.topology.pending import Pending
from megazero.zero.flat import FlatLayout
from megazero.zero.loans import Loans


class UnitGradients:
    """Below stage 2 one `resident` buffer collects the whole step, and is reduced in place.

    Otherwise each `open` takes a new buffer, which its reduction then owns and frees. So backward
    can never refill a buffer that is still on the wire.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        layout: FlatLayout,
        group: Group,
        replicas: Group,
        loans: Loans,
        *,
        resident: bool,
    ) -> None:
        self.resident = resident
        self.reduced = False  # Whether `shard` has any of this step's gradient.
        self.summed_over_replicas = False
        self._slots = slots
        self._layout = layout
        self._group = group
        self._replicas = replicas
        self._loans = loans
        self._storage = torch.zeros(
            layout.size if resident else layout.shard_size, dtype=torch.float32, device=loans.device
        )
        self.shard = layout.shard_of(self._storage) if resident else self._storage
        self._whole: Tensor | None = None

    @property
    def is_open(self) -> bool:
        return self._whole is not None

    def open(self) -> None:
        """Give the slots somewhere to write."""
        if self._whole is not None:
            return
        reuse = self.resident and not self.reduced
        self._whole = (
            self._storage if reuse else self._loans.empty(self._layout.size, torch.float32)
        )
        for slot, view in zip(self._slots, self._layout.views(self._whole), strict=True):
            slot.grad, slot.written = view, False

    def start_reduce(self) -> Pending:
        """Add all ranks' open gradients into the shards; a rank with none adds zeros.

        A unit's reductions must be awaited in the order in which they were started.
        """
        self.open()
        for slot in self._slots:
            assert slot.grad is not None
            if not slot.written:
                slot.grad.zero_()
        whole = self._close()
        if not self.reduced:
            self.reduced = True
            return self._group.start_reduce_scatter(self.shard, whole)
        own = self._layout.shard_of(whole)
        return self._group.start_reduce_scatter(own, whole).then(lambda: self._add(own))

    def start_replica_sum(self) -> Pending:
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
        whole, self._whole = self._whole, None
        assert whole is not None
        for slot in self._slots:
            slot.grad = None
        return whole
