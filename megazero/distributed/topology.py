"""The one object that says where a rank stands along every axis."""

from collections.abc import Sequence
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from megazero.distributed.comm_stats import CommStats
from megazero.distributed.devices import local_device
from megazero.distributed.grid import RankGrid
from megazero.distributed.group import Group
from megazero.distributed.rendezvous import BACKEND_TIMEOUT, init_distributed
from megazero.distributed.transport import ExchangeTransport, Transport
from megazero.distributed.watchdog.processes import delay_aborts
from megazero.distributed.watchdog.watchdog import Watchdog
from megazero.errors import UsageError

_Partition = tuple[tuple[int, ...], ...]


class Topology:
    """The world as a tensor x data x pipeline grid, with this rank's `Group` along each axis.

    All ranks build it together, with the same arguments. `data` defaults to what is left,
    and `timeout` to what `init_distributed` was given.
    """

    def __init__(
        self,
        tensor: int = 1,
        pipeline: int = 1,
        data: int | None = None,
        *,
        order: str = "tp-dp-pp",
        timeout: timedelta | None = None,
    ) -> None:
        self._rank, size, self.device, self.watchdog = self._join(timeout)
        if data is None and min(tensor, pipeline) > 0:
            data = max(1, size // (tensor * pipeline))
        if data is None or min(tensor, pipeline, data) < 1 or tensor * pipeline * data != size:
            raise UsageError(
                f"tensor {tensor} x pipeline {pipeline} x data {data} does not make the "
                f"{size} ranks of this job"
            )
        self.comm_stats = CommStats()
        self.grid = RankGrid.ordered(order, tensor=tensor, pipeline=pipeline, data=data)
        self.watchdog.name_ranks(self.grid.describe)
        self._groups: dict[tuple[_Partition, bool], Group] = {}
        self.tensor = self._along("tensor")
        self.data = self._along("data")
        self.pipeline = self._along("pipeline")
        self.world = self._group("world", [range(size)])

    def __repr__(self) -> str:
        return f"Topology({self.grid.describe(self._rank)} of {self.grid.size})"

    def subgroup(
        self, name: str, axis: str, members: Sequence[Sequence[int]], *, on_host: bool = False
    ) -> Group:
        """Split the groups along `axis` into `members`, given in that axis's ranks.

        The whole world calls this together. A rank that is not listed is alone. A group
        `on_host` carries CPU tensors, and has a queue of its own.
        """
        lines = self.grid.lines(axis)
        return self._group(
            name, [[line[index] for index in part] for line in lines for part in members], on_host
        )

    def blocks(self, name: str, axis: str, size: int) -> Group:
        """Subgroups of `size` neighbours along `axis`."""
        firsts = range(0, self.grid.sizes[axis], size)
        return self.subgroup(name, axis, [range(first, first + size) for first in firsts])

    def across_blocks(self, name: str, axis: str, size: int) -> Group:
        """Subgroups of the ranks that have the same place in their block of `size`."""
        length = self.grid.sizes[axis]
        return self.subgroup(name, axis, [range(place, length, size) for place in range(size)])

    def _join(self, timeout: timedelta | None) -> tuple[int, int, torch.device, Watchdog]:
        """This process's rank, the size of its world, its device and its watchdog."""
        init_distributed(timeout=timeout)
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return rank, size, local_device(), Watchdog.running() or Watchdog()

    def _along(self, axis: str) -> Group:
        return self._group(axis, self.grid.lines(axis))

    def _group(self, name: str, parts: Sequence[Sequence[int]], on_host: bool = False) -> Group:
        partition = tuple(tuple(part) for part in parts if len(part) > 1)
        if not partition:
            return Group(name, None, self.comm_stats)
        # Groups of the same ranks are one group: each costs NCCL memory.
        if (partition, on_host) not in self._groups:
            what = f"setting up the {name} groups of {len(partition[0])}"
            transport = self.watchdog.connect(what, lambda: self._connect(partition, on_host))
            own = next((sorted(ranks) for ranks in partition if self._rank in ranks), None)
            account = self.watchdog.account(name, own) if own else None
            self._groups[partition, on_host] = Group(name, transport, self.comm_stats, account)
        return self._groups[partition, on_host]

    def _connect(self, partition: _Partition, on_host: bool) -> Transport | None:
        device = torch.device("cpu") if on_host else self.device
        if device.type == "cpu":
            delay_aborts()
        nccl = device.type == "cuda" and "nccl" in dist.get_backend()
        transport = None
        for ranks in partition:  # Every rank must see every group made, its own or not.
            # Without priority, a matrix product takes every SM before the collective beside it.
            options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True) if nccl else None
            backend = "nccl" if nccl else "gloo" if on_host else None
            made = dist.new_group(list(ranks), BACKEND_TIMEOUT, backend, options)
            if self._rank in ranks:
                kind = ExchangeTransport if device.type == "cpu" else Transport
                transport = kind(cast(dist.ProcessGroup, made), device)
        if nccl and transport:
            transport.warm_up(neighbours=list(map(list, partition)) == self.grid.lines("pipeline"))
        return transport
