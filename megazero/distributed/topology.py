"""The one object that says where a rank stands along every axis."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from megazero.distributed.comm_stats import CommStats
from megazero.distributed.devices import local_device, uses_nccl
from megazero.distributed.grid import RankGrid
from megazero.distributed.group import Group
from megazero.distributed.rendezvous import BACKEND_TIMEOUT, init_distributed
from megazero.distributed.transport import ExchangeTransport, Transport
from megazero.distributed.watchdog.processes import delay_aborts
from megazero.distributed.watchdog.watchdog import Watchdog
from megazero.errors import UsageError

_Partition = tuple[tuple[int, ...], ...]
# A message's kernel spins beside compute until its peer is ready, and holds an SM for each of its
# thread blocks. NCCL would take up to 32 over NVLink, for a rate that a pipeline does not need.
_MESSAGE_BLOCKS = 4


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
            on_gpu = self.device.type == "cuda" and not on_host
            if own and self._uses_nccl(on_host):
                account = self.watchdog.account(name, own, on_gpu, warm_up=True)
                warm_up(Group(name, transport, CommStats(), account), self._is_pipeline(partition))
            account = self.watchdog.account(name, own, on_gpu) if own else None
            self._groups[partition, on_host] = Group(name, transport, self.comm_stats, account)
        return self._groups[partition, on_host]

    def _uses_nccl(self, on_host: bool) -> bool:
        return not on_host and uses_nccl(self.device)

    def _is_pipeline(self, partition: _Partition) -> bool:
        return list(map(list, partition)) == self.grid.lines("pipeline")

    def _connect(self, partition: _Partition, on_host: bool) -> Transport | None:
        device = torch.device("cpu") if on_host else self.device
        if device.type == "cpu":
            delay_aborts()
        nccl = self._uses_nccl(on_host)
        linked = nccl and self._is_pipeline(partition)
        transport = None
        for ranks in partition:  # Every rank must see every group made, its own or not.
            if nccl:
                made = _nccl_group(ranks)
            else:
                made = dist.new_group(list(ranks), BACKEND_TIMEOUT, "gloo" if on_host else None)
            links = self._link_neighbours(ranks) if linked else None
            if self._rank in ranks:
                kind = ExchangeTransport if device.type == "cpu" else Transport
                transport = kind(cast(dist.ProcessGroup, made), device, links)
        return transport

    def _link_neighbours(self, ranks: Sequence[int]) -> dict[int, dist.ProcessGroup]:
        """A group for each pair of stages, so that only their messages get few SMs.

        The pipeline group itself may also be the world, or sum the tied embeddings' gradients.
        """
        links = {}
        for first, second in _ring(len(ranks)):
            link = _nccl_group((ranks[first], ranks[second]), _MESSAGE_BLOCKS)
            if self._rank in (ranks[first], ranks[second]):
                links[second if self._rank == ranks[first] else first] = link
        return links


def warm_up(group: Group, neighbours: bool) -> None:
    """Make NCCL connect and take its memory, before PyTorch's cache holds it all."""
    token = torch.zeros(1, device=group.device)
    group.all_reduce(token)
    for pair in _ring(group.size) if neighbours else ():  # All ranks go round in one order.
        for source, target in (pair, pair[::-1]):
            if group.rank == source:
                group.start_send(token, target).wait()
            elif group.rank == target:
                group.start_receive(token, source).wait()
    token.item()  # On a GPU only a read makes the host wait.


def _ring(size: int) -> list[tuple[int, int]]:
    """Each pair of neighbours. With interleaving, the last stage sends to the first."""
    return [(first, (first + 1) % size) for first in range(size if size > 2 else 1)]


def _nccl_group(ranks: Sequence[int], max_blocks: int | None = None) -> Any:
    # Without priority, a matmul takes every SM before the collective beside it.
    options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = BACKEND_TIMEOUT  # c10d warns if it differs from the argument.
    if max_blocks:
        options.config.max_ctas = max_blocks
    return dist.new_group(list(ranks), BACKEND_TIMEOUT, "nccl", options)
