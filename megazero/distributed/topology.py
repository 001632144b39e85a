"""The one object that says where a rank stands along every axis."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from megazero.config.axes import (
    AXES,
    DEFAULT_ORDER,
    EXPERT,
    describe_sizes,
    loss_axes,
    sample_axes,
    zero_axes,
)
from megazero.config.values import listing
from megazero.distributed.comm_stats import CommStats
from megazero.distributed.devices import local_device, uses_nccl
from megazero.distributed.grid import RankGrid
from megazero.distributed.group import Group
from megazero.distributed.rendezvous import BACKEND_TIMEOUT, init_distributed
from megazero.distributed.transport import ExchangeTransport, Transport
from megazero.distributed.watchdog.processes import delay_aborts
from megazero.distributed.watchdog.watchdog import Watchdog
from megazero.errors import UsageError

Axes = str | Sequence[str]  # One axis, or several to flatten.
# A message's kernel spins beside compute until its peer is ready, and holds an SM for each of its
# thread blocks. NCCL would take up to 32 over NVLink, for a rate that a pipeline does not need.
_MESSAGE_BLOCKS = 4


class GroupKey(NamedTuple):
    """Groups with equal keys are one group."""

    partition: tuple[tuple[int, ...], ...]  # Of the world, in global ranks.
    on_host: bool
    owner: str | None  # The name of a group that does not share its communicator.


class Topology:
    """The world as a grid of named axes, with this rank's `Group` along each.

    All ranks build it together, with the same arguments. `data` defaults to what is left,
    and `timeout` to what `init_distributed` was given. `other_sizes` are those of further axes.

    Three groups are flattened from the axes that the table marks for them:

    - `data`: the ranks that read other samples.
    - `loss`: those that compute the loss of other tokens, and so sum their token counts.
    - `zero`: those that hold the same parameters, sum their gradients and share ZeRO shards.

    The `expert` group is cut out of `zero`, and adds no ranks. Its members hold other experts.
    """

    def __init__(
        self,
        tensor: int = 1,
        pipeline: int = 1,
        data: int | None = None,
        *,
        order: str = DEFAULT_ORDER,
        timeout: timedelta | None = None,
        expert: int = 1,
        **other_sizes: int,
    ) -> None:
        sizes = {axis.name: 1 for axis in AXES}
        if unknown := other_sizes.keys() - sizes.keys():
            raise TypeError(f"Topology has no axis {min(unknown)}, only {listing(sizes, 'and')}")
        self._rank, size, self.device, self.watchdog = self._join(timeout)
        sizes |= {"tensor": tensor, "pipeline": pipeline, **other_sizes}
        if data is None and min(sizes.values()) > 0:
            data = max(1, size // math.prod(sizes.values()))
        sizes["data"] = data or 0
        if min(sizes.values()) < 1 or math.prod(sizes.values()) != size:
            given = describe_sizes({**sizes, "data": data})
            raise UsageError(f"{given} does not make the {size} ranks of this job")
        self.comm_stats = CommStats()
        self.grid = RankGrid.ordered(order, expert=expert, **sizes)
        self.watchdog.name_ranks(self.grid.describe)
        self._groups: dict[GroupKey, Group] = {}
        self.axes = {
            axis.name: self.flatten(axis.name, axis.name, own_communicator=axis.own_communicator)
            for axis in AXES
        }
        self.tensor, self.pipeline = self.axes["tensor"], self.axes["pipeline"]
        self.context = self.axes["context"]
        self.expert = self.flatten(EXPERT, EXPERT, own_communicator=True)
        self.data = self.flatten("data", sample_axes())
        self.zero = self.flatten("zero", zero_axes())
        self.loss = self.flatten("loss", loss_axes())
        self.world = self._group("world", [range(size)])

    def __repr__(self) -> str:
        return f"Topology({self.grid.describe(self._rank)} of {self.grid.size})"

    def flatten(self, name: str, axes: Axes, *, own_communicator: bool = False) -> Group:
        """The ranks that differ only along `axes`, numbered in the order of their global ranks.

        The whole world calls this together. Groups of the same ranks share one communicator, and
        so one queue of operations, except for a group that asks for its `own_communicator`.
        """
        return self._group(name, self.grid.lines(*_names(axes)), own_communicator=own_communicator)

    def subgroup(
        self, name: str, axes: Axes, members: Sequence[Sequence[int]], *, on_host: bool = False
    ) -> Group:
        """Split the groups along `axes` into `members`, given in those groups' ranks.

        The whole world calls this together. A rank that is not listed is alone. A group
        `on_host` carries CPU tensors, and shares no queue with those that carry the device's.
        """
        parts = [
            [line[i] for i in part] for line in self.grid.lines(*_names(axes)) for part in members
        ]
        return self._group(name, parts, on_host=on_host)

    def blocks(self, name: str, axes: Axes, size: int) -> Group:
        """Subgroups of `size` neighbours along `axes`."""
        firsts = range(0, self.grid.size_along(*_names(axes)), size)
        return self.subgroup(name, axes, [range(first, first + size) for first in firsts])

    def across_blocks(self, name: str, axes: Axes, size: int) -> Group:
        """Subgroups of the ranks that have the same place in their block of `size`."""
        length = self.grid.size_along(*_names(axes))
        return self.subgroup(name, axes, [range(place, length, size) for place in range(size)])

    def _join(self, timeout: timedelta | None) -> tuple[int, int, torch.device, Watchdog]:
        """This process's rank, the size of its world, its device and its watchdog."""
        init_distributed(timeout=timeout)
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return rank, size, local_device(), Watchdog.running() or Watchdog()

    def _group(
        self,
        name: str,
        parts: Sequence[Sequence[int]],
        *,
        on_host: bool = False,
        own_communicator: bool = False,
    ) -> Group:
        partition = tuple(tuple(part) for part in parts if len(part) > 1)
        if not partition:
            return Group(name, None, self.comm_stats)
        # Each communicator costs NCCL memory.
        key = GroupKey(partition, on_host, name if own_communicator else None)
        if key not in self._groups:
            what = f"setting up the {name} groups of {len(partition[0])}"
            transport = self.watchdog.connect(what, lambda: self._connect(key))
            own = next((sorted(ranks) for ranks in partition if self._rank in ranks), None)
            on_gpu = self.device.type == "cuda" and not on_host
            if own and self._uses_nccl(on_host):
                account = self.watchdog.account(name, own, on_gpu, warm_up=True)
                group = Group(name, transport, CommStats(), account)
                if own_communicator:  # Such groups trade tokens, over connections of their own.
                    group.all_to_all(torch.zeros(group.size, device=group.device))
                warm_up(group, self._is_pipeline(key))
            account = self.watchdog.account(name, own, on_gpu) if own else None
            self._groups[key] = Group(name, transport, self.comm_stats, account)
        return self._groups[key]

    def _uses_nccl(self, on_host: bool) -> bool:
        return not on_host and uses_nccl(self.device)

    def _is_pipeline(self, key: GroupKey) -> bool:
        return key.owner is None and list(map(list, key.partition)) == self.grid.lines("pipeline")

    def _connect(self, key: GroupKey) -> Transport | None:
        device = torch.device("cpu") if key.on_host else self.device
        if device.type == "cpu":
            delay_aborts()
        nccl = self._uses_nccl(key.on_host)
        linked = nccl and self._is_pipeline(key)
        transport = None
        for ranks in key.partition:  # Every rank must see every group made, its own or not.
            if nccl:
                made = _nccl_group(ranks)
            else:
                made = dist.new_group(list(ranks), BACKEND_TIMEOUT, "gloo" if key.on_host else None)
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


def _names(axes: Axes) -> Sequence[str]:
    return [axes] if isinstance(axes, str) else axes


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
