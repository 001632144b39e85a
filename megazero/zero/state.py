"""A rank's share of the model's state."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megazero.sharding.boxes import LocalChunk
from megazero.zero.param_group import FlatParamGroup, Placement
from megazero.zero.reductions import Reductions
from megazero.zero.replicated import ReplicatedGradSync


class ShardedState:
    """Every method is collective."""

    def __init__(self, units: Sequence[FlatParamGroup], placement: Placement) -> None:
        self.units = list(units)
        self.placement = placement
        self.reductions = Reductions(placement.config.overlap)
        self.replicated = ReplicatedGradSync(units, placement.topology)

    def gather_by_name(self, ours: Mapping[str, Any]) -> dict[str, Any]:
        """From a JSON value for each of this rank's parameters, that of each in the model."""
        everyone = self.placement.topology.pipeline.all_gather_object(ours)
        return {name: value for theirs in everyone for name, value in theirs.items()}

    def fill(self, source: Callable[[LocalChunk], None]) -> None:
        """Set the weights: `source` writes each of this rank's chunks. No rank sees more."""
        self.synchronize()
        for unit in self.units:
            if unit.trainable:
                unit.add_master()
            for chunk in unit.local_chunks(unit.weights):
                source(chunk)
            unit.publish_weights()

    def synchronize(self) -> None:
        """Finish what the last update started, so that the shards may be read or written."""
        for unit in self.units:
            unit.parameters.wait()
            unit.parameters.release()
        self.placement.offload.synchronize()

    def finish_gradients(self) -> None:
        """Afterwards the shards hold the step's gradient, the same in every copy. Call it once."""
        self.reductions.finish(self.units)
        self.replicated.sum_gradients([unit for unit in self.units if unit.has_gradient])

    def clear_gradients(self) -> None:
        for unit in self.units:
            unit.clear_gradients()

    def owned(self, unit: FlatParamGroup, shard: Tensor) -> Iterable[LocalChunk]:
        """The chunks of `shard` that this rank owns: each has one owner in the world."""
        chunks = unit.local_chunks(shard)
        return [c for c in chunks if self.replicated.owns(unit, c.spec, c.first_copy)]

    def assemble(self, shard_of: Callable[[FlatParamGroup], Tensor | None]) -> dict[str, Tensor]:
        """Full fp32 tensors by name, on the CPU of every rank."""
        return {name: full.cpu() for name, full in self.each_full(shard_of)}

    def each_full(
        self,
        shard_of: Callable[[FlatParamGroup], Tensor | None],
        only: Container[str] | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Names with their full fp32 tensors, one at a time on the device."""
        self.placement.offload.synchronize()
        topology = self.placement.topology
        shapes: dict[str, tuple[int, ...]] = {}
        chunks: dict[str, list[LocalChunk]] = defaultdict(list)
        for unit in self.units:
            if (shard := shard_of(unit)) is not None:
                shapes |= {s.name: s.shape for s in unit.specs if only is None or s.name in only}
                for chunk in self.owned(unit, shard):
                    chunks[chunk.spec.name].append(chunk)
        for name, shape in self.gather_by_name(shapes).items():
            full = torch.zeros(shape, dtype=torch.float32, device=topology.device)
            for chunk in chunks[name]:
                full[chunk.box.slices] = chunk.view.to(topology.device)
            topology.world.all_reduce(full)
            yield name, full
