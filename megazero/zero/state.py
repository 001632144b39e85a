"""A rank's share of the model's state."""

from collections.abc import Callable, Iterable, Sequence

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

    def fill(self, source: Callable[[LocalChunk], None]) -> None:
        """Set the weights: `source` writes each of this rank's parts. No rank sees more."""
        self.synchronize()
        for unit in self.units:
            if unit.trainable:
                unit.add_master()
            for part in unit.local_chunks(unit.weights):
                source(part)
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
        """The parts of `shard` that this rank answers for: each has one owner in the world."""
        if self.placement.replicas.rank > 0:
            return []
        later_stage = self.replicated.ends.rank > 0
        return [
            part
            for part in unit.local_chunks(shard)
            if part.first_copy and not (part.spec.tied and later_stage)
        ]

    def assemble(self, shard_of: Callable[[FlatParamGroup], Tensor | None]) -> dict[str, Tensor]:
        """Whole fp32 tensors by name, on the CPU of every rank. The device holds one at a time."""
        self.placement.offload.synchronize()
        topology = self.placement.topology
        shapes: dict[str, tuple[int, ...]] = {}
        parts: list[LocalChunk] = []
        for unit in self.units:
            if (shard := shard_of(unit)) is not None:
                shapes |= {sharded.spec.name: sharded.spec.shape for sharded in unit.sharded_params}
                parts += self.owned(unit, shard)
        wholes = {}
        for stage in topology.pipeline.all_gather_object(shapes):
            for name, shape in stage.items():
                whole = torch.zeros(shape, dtype=torch.float32, device=topology.device)
                for part in parts:
                    if part.spec.name == name:
                        whole[part.box.slices] = part.view.to(topology.device)
                topology.world.all_reduce(whole)
                wholes[name] = whole.cpu()
        return wholes
