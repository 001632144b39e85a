"""A unit's weights in the model's precision: this rank's shard, and the whole while gathered."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megazero.sharding.slot import Slot, placeholder
from megazero.topology.group import Group
from megazero.topology.pending import Pending
from megazero.zero.flat import FlatLayout
from megazero.zero.host import HostLink
from megazero.zero.loans import Loans


class UnitParameters:
    """Below stage 3 the whole is `resident`, and the shard is a slice of it.

    At stage 3 each gather fills a new buffer and a release only drops references. So a view that
    somebody kept costs memory, but never shows garbage.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        layout: FlatLayout,
        group: Group,
        link: HostLink,
        loans: Loans,
        dtype: torch.dtype,
        *,
        resident: bool,
        offloaded: bool,
    ) -> None:
        self.resident = resident
        self.offloaded = offloaded
        self.whole: Tensor | None = None
        self._slots = slots
        self._layout = layout
        self._group = group
        self._link = link
        self._loans = loans
        self._nothing = placeholder((), dtype, link.device)
        self._gathering: Pending | None = None
        if resident:
            self.whole = self._nothing.new_zeros(layout.size)
            self.shard = layout.shard_of(self.whole)
        elif offloaded:
            self.shard = link.zeros(layout.shard_size, dtype)
        else:
            self.shard = self._nothing.new_zeros(layout.shard_size)

    def start_gather(self) -> None:
        """Does nothing if the whole is here or on its way."""
        if self.whole is None:
            self.whole = self._loans.empty(self._layout.size, self.shard.dtype)
            self._gathering = self._start_filling(self.whole).then(self._bind)

    def start_lending(self) -> Pending:
        """Join a gather for the sake of other ranks, and keep nothing of it."""
        return self._start_filling(self._loans.empty(self._layout.size, self.shard.dtype))

    def wait(self) -> None:
        gathering, self._gathering = self._gathering, None
        if gathering is not None:
            gathering.wait()

    def release(self) -> None:
        if not self.resident and self.whole is not None:
            self.wait()
            self._unbind()

    def start_refresh(self) -> None:
        """The shards have changed: bring a resident whole up to date. Nothing may be in flight."""
        if self.resident:
            assert self.whole is not None
            self._gathering = self._group.start_all_gather(self.whole, self.shard)

    def take_over(self) -> None:
        """Point the slots' parameters at this buffer, whatever they held before."""
        if self.resident:
            self._bind()
        else:
            self._unbind()

    def _start_filling(self, whole: Tensor) -> Pending:
        if not self.offloaded:
            return self._group.start_all_gather(whole, self.shard)
        own = self._layout.shard_of(whole)
        return self._link.fetch(own, self.shard, lambda: self._group.start_all_gather(whole, own))

    def _bind(self) -> None:
        assert self.whole is not None
        for slot, view in zip(self._slots, self._layout.views(self.whole), strict=True):
            slot.bind(view)

    def _unbind(self) -> None:
        self.whole = None
        for slot in self._slots:
            slot.unbind(self._nothing)
