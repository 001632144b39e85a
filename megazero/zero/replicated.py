"""Parameters that several tensor-parallel ranks or pipeline stages hold.

Peers have equal flat layouts, so their gradients are made equal on the shards, once per step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megazero.distributed.topology import Topology
from megazero.kernels.interface import Ranges
from megazero.sharding.spec import ParamSpec
from megazero.zero.param_group import FlatParamGroup


@dataclass(frozen=True)
class ShardRange:
    """A range of a unit's shard, all of which has the same holders."""

    index: int  # Of the parameter in its unit.
    start: int
    stop: int
    copies: int  # Tensor-parallel ranks that hold it.
    first_copy: bool  # Of those, this is the first.
    tied: bool


def _shard_ranges(unit: FlatParamGroup, topology: Topology) -> list[ShardRange]:
    found = []
    for index, sharded in enumerate(unit.sharded_params):
        for tp_slice in sharded.spec.flat_tp_slices(topology.tensor.rank, topology.tensor.size):
            start, stop = unit.layout.in_shard(
                index, tp_slice.local_start, tp_slice.local_start + tp_slice.length
            )
            if start < stop:
                tied = sharded.spec.tied and topology.pipeline.size > 1
                first = tp_slice.is_first_copy(topology.tensor.rank)
                found.append(ShardRange(index, start, stop, tp_slice.copies, first, tied))
    return found


class ReplicatedGradSync:
    def __init__(self, units: Sequence[FlatParamGroup], topology: Topology) -> None:
        self.shard_ranges = {unit: _shard_ranges(unit, topology) for unit in units}
        tensor, stages = topology.tensor, topology.pipeline.size
        counts = {
            tp_slice.copies
            for unit in units
            for sharded in unit.sharded_params
            for tp_slice in sharded.spec.flat_tp_slices(tensor.rank, tensor.size)
        }
        # Stages hold different parameters, but all of them must help to make each group.
        counts = set().union(*topology.pipeline.all_gather_object(sorted(counts)))
        self.replica_groups = {
            count: topology.blocks(f"tensor/{count}", "tensor", count)
            for count in sorted(counts - {1})
        }
        self.embedding_group = topology.subgroup("tie", "pipeline", [sorted({0, stages - 1})])

    def owns(self, unit: FlatParamGroup, spec: ParamSpec, first_copy: bool) -> bool:
        """The rule that gives each element of the model one owner, who counts it and saves it.

        Of the ranks whose shards hold it, that is the first HSDP replica's first tensor-parallel
        copy, in the first pipeline stage.
        """
        later_stage = spec.tied and self.embedding_group.rank > 0
        return unit.placement.replicas.rank == 0 and first_copy and not later_stage

    def counted(self, unit: FlatParamGroup) -> list[ShardRange]:
        """The ranges of the unit's shard that this rank owns, and so counts in the norm."""
        return [
            span
            for span in self.shard_ranges[unit]
            if self.owns(unit, unit.sharded_params[span.index].spec, span.first_copy)
        ]

    def sum_gradients(self, units: Sequence[FlatParamGroup]) -> None:
        """Give every copy the same bits."""
        shared: dict[int, list[Tensor]] = defaultdict(list)
        tied = []
        for unit in units:
            for shard_range in self.shard_ranges[unit]:
                grad = unit.gradients.shard[shard_range.start : shard_range.stop]
                if shard_range.tied:
                    tied.append(grad)
                if shard_range.copies == 1:
                    continue
                # Copies that each saw the full gradient take the first one's. Kernels with
                # atomics would otherwise let them drift apart.
                partial = unit.sharded_params[shard_range.index].spec.partial_gradient
                if not partial and not shard_range.first_copy:
                    grad.zero_()
                shared[shard_range.copies].append(grad)
        for count, grads in sorted(shared.items()):
            joined = torch.cat(grads)
            self.replica_groups[count].all_reduce(joined)
            torch._foreach_copy_(grads, joined.split([len(grad) for grad in grads]))
        for grad in tied:
            self.embedding_group.all_reduce(grad)


def ranges_of(shard_ranges: Sequence[ShardRange]) -> Ranges:
    return tuple((shard_range.start, shard_range.stop) for shard_range in shard_ranges)
