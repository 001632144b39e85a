"""A unit: the parameters that are all-gathered, reduced and updated together. Usually a block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from megazero.config.axes import zero_axes
from megazero.config.layout import ZeroConfig
from megazero.distributed.group import Group
from megazero.distributed.topology import Topology
from megazero.kernels.interface import Ranges
from megazero.sharding.boxes import LocalChunk, chunks_of
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import ParamSpec
from megazero.zero.buffer_pool import BufferPool
from megazero.zero.fixed_point import FixedPointGrads
from megazero.zero.flat import FlatLayout
from megazero.zero.gradients import FlatGrads
from megazero.zero.offload import OffloadStreams
from megazero.zero.parameters import FlatParams


@dataclass(frozen=True)
class Placement:
    """The ranks that hold a unit, as HSDP's replicas x shards. At stage 0 each is a replica."""

    config: ZeroConfig
    topology: Topology
    axes: tuple[str, ...]  # Those of `group`.
    group: Group  # All that hold the unit: its gradient is summed over them.
    shards: Group  # Those that divide one copy of it between them.
    replicas: Group  # Those that hold the same shard.
    offload: OffloadStreams
    pool: BufferPool
    bit_exact: bool = False

    @classmethod
    def of(cls, config: ZeroConfig, topology: Topology, bit_exact: bool = False) -> "Placement":
        """Over `topology.zero`. The whole world calls this together."""
        axes, device = zero_axes(), topology.device
        groups = _groups(config, topology, axes, "")
        memory = OffloadStreams(device), BufferPool(device)
        return cls(config, topology, axes, *groups, *memory, bit_exact)

    def over(self, axes: tuple[str, ...]) -> "Placement":
        """The same over an expert's axes. The whole world calls this together."""
        if axes == self.axes:
            return self
        group, shards, replicas = _groups(self.config, self.topology, axes, "/experts")
        return replace(self, axes=axes, group=group, shards=shards, replicas=replicas)


def _groups(
    config: ZeroConfig, topology: Topology, axes: tuple[str, ...], suffix: str
) -> tuple[Group, Group, Group]:
    group = topology.flatten(f"zero{suffix}", axes)
    size = config.shards_among(group.size)
    shards = topology.blocks(f"shard{suffix}", axes, size)
    return group, shards, topology.across_blocks(f"replica{suffix}", axes, size)


class FlatParamGroup:
    """Gradients and optimizer state are allocated on first use, so a frozen unit has none."""

    def __init__(
        self,
        name: str,
        sharded_params: Sequence[ShardedParam],
        placement: Placement,
        dtype: torch.dtype,
        *,
        persistent: bool = False,
    ) -> None:
        """A `persistent` unit keeps its parameters unsharded at stage 3 too."""
        self.name = name
        self.sharded_params = list(sharded_params)
        self.placement = placement
        config, shards = placement.config, placement.shards
        shapes = [tuple(sharded.param.shape) for sharded in sharded_params]
        self.layout = FlatLayout(shapes, shards.rank, shards.size, placement.bit_exact)
        offloaded = config.offload_param and not persistent
        self.parameters = FlatParams(
            self.sharded_params,
            self.layout,
            shards,
            placement.offload,
            placement.pool,
            dtype,
            persistent=persistent or config.keeps_whole_weights(shards.size),
            offloaded=offloaded,
        )
        # The optimizer's fp32 shards by name; "master" where the weights are not fp32 themselves.
        self.state: dict[str, Tensor] = {}
        # Updates so far, for each parameter: one that went unused in a step falls behind.
        self.steps = torch.zeros(
            len(sharded_params), dtype=torch.float32, device=placement.offload.device
        )

    def __repr__(self) -> str:
        return f"FlatParamGroup({self.name!r})"

    @cached_property
    def specs(self) -> tuple[ParamSpec, ...]:
        return tuple(sharded.spec for sharded in self.sharded_params)

    @cached_property
    def gradients(self) -> FlatGrads:
        placement = self.placement
        return (FixedPointGrads if placement.bit_exact else FlatGrads)(
            self.sharded_params,
            self.layout,
            placement.shards,
            placement.replicas,
            placement.pool,
            persistent=placement.config.keeps_whole_gradients(placement.shards.size),
        )

    @property
    def update_ranges(self) -> Ranges:
        """What the optimizer updates of the shard, for each parameter.

        A kernel may round the tail of a vector in another way. With the padding, which stays zero,
        there is no tail.
        """
        return self.layout.padded_ranges if self.placement.bit_exact else self.layout.ranges

    @property
    def has_gradient(self) -> bool:
        return "gradients" in vars(self) and self.gradients.reduced

    @property
    def has_open_gradient(self) -> bool:
        return "gradients" in vars(self) and self.gradients.is_open

    @property
    def trainable(self) -> bool:
        return any(sharded.param.requires_grad for sharded in self.sharded_params)

    @property
    def weights(self) -> Tensor:
        """The shard in the highest precision that is kept."""
        return self.state.get("master", self.parameters.shard)

    def add_state(self, name: str, fill: float = 0.0) -> Tensor:
        """An fp32 shard of optimizer state, made if it is not there."""
        if name not in self.state:
            size, offload = self.layout.shard_size, self.placement.offload
            if self.placement.config.offload_optimizer:
                self.state[name] = offload.zeros(size, torch.float32).fill_(fill)
            else:
                self.state[name] = self.steps.new_full((size,), fill)
        return self.state[name]

    def add_master(self) -> None:
        if self.parameters.shard.dtype != torch.float32 and "master" not in self.state:
            self.add_state("master").copy_(self.parameters.shard)

    def publish_weights(self) -> None:
        """`weights` have been written: make them the model's. Collective."""
        if self.weights is not self.parameters.shard:
            self.parameters.shard.copy_(self.weights)
        self.parameters.bind_params()
        self.parameters.start_param_sync()
        self.parameters.wait()

    def own_range(self, index: int, shard: Tensor, flat: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's elements of a parameter: in `shard`, and in the flattened parameter."""
        (start, stop), first = self.layout.ranges[index], self.layout.first_element(index)
        return shard[start:stop], flat[first : first + stop - start]

    def all_gather_param(self, index: int, shard: Tensor) -> Tensor:
        """One parameter's elements of `shard` from all ranks, in fp32 on the device. Collective."""
        self.placement.offload.synchronize()
        full = self.steps.new_zeros(self.layout.shapes[index])
        source, target = self.own_range(index, shard, full.view(-1))
        target.copy_(source)
        self.placement.shards.all_reduce(full)
        return full

    def local_chunks(self, shard: Tensor) -> Iterator[LocalChunk]:
        """The boxes of logical tensors in `shard`: the weights, the gradient or any state."""
        tensor = self.placement.topology.tensor
        for index, (start, stop) in enumerate(self.layout.ranges):
            spec, first = self.sharded_params[index].spec, self.layout.first_element(index)
            yield from chunks_of(spec, tensor.rank, tensor.size, shard[start:stop], first)

    def clear_gradients(self) -> None:
        if "gradients" in vars(self):
            self.gradients.clear()
