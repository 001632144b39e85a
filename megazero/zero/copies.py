"""Parameters that several tensor-parallel ranks or pipeline stages hold.

Peers have equal flat layouts, so their gradients are made equal on the shards, once a step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megazero.kernels.interface import Ranges
from megazero.topology.topology import Topology
from megazero.zero.unit import Unit


@dataclass(frozen=True)
class Stretch:
    """A range of a unit's shard, all of which has the same holders."""

    slot: int
    start: int
    stop: int
    copies: int  # Tensor-parallel ranks that hold it.
    tied: bool


def _stretches(unit: Unit, topology: Topology) -> list[Stretch]:
    found = []
    for index, slot in enumerate(unit.slots):
        for piece in slot.spec.flat_pieces(topology.tensor.rank, topology.tensor.size):
            start, stop = unit.layout.in_shard(
                index, piece.local_start, piece.local_start + piece.length
            )
            if start < stop:
                tied = slot.spec.tied and topology.pipeline.size > 1
                found.append(Stretch(index, start, stop, piece.copies, tied))
    return found


class Copies:
    def __init__(self, units: Sequence[Unit], topology: Topology) -> None:
        self._topology = topology
        self.stretches = {unit: _stretches(unit, topology) for unit in units}
        tensor, stages = topology.tensor, topology.pipeline.size
        counts = {
            piece.copies
            for unit in units
            for slot in unit.slots
            for piece in slot.spec.flat_pieces(tensor.rank, tensor.size)
        }
        # Stages hold different parameters, but all of them must help to make each group.
        counts = set().union(*topology.pipeline.all_gather_object(sorted(counts)))
        self.holders = {
            count: topology.blocks(f"tensor/{count}", "tensor", count)
            for count in sorted(counts - {1})
        }
        self.ends = topology.subgroup("tie", "pipeline", [sorted({0, stages - 1})])

    def counted(self, unit: Unit) -> list[Stretch]:
        """What this rank counts in the norm: each element of the model is counted by one rank."""
        if unit.placement.replicas.rank > 0:
            return []
        return [
            stretch
            for stretch in self.stretches[unit]
            if self._topology.tensor.rank % stretch.copies == 0
            and not (stretch.tied and self.ends.rank > 0)
        ]

    def sum_gradients(self, units: Sequence[Unit]) -> None:
        """Give every copy the same bits."""
        shared: dict[int, list[Tensor]] = defaultdict(list)
        tied = []
        for unit in units:
            for stretch in self.stretches[unit]:
                grad = unit.gradients.shard[stretch.start : stretch.stop]
                if stretch.tied:
                    tied.append(grad)
                if stretch.copies == 1:
                    continue
                # Copies that each saw the whole gradient take the first one's. Kernels with
                # atomics would otherwise let them drift apart.
                whole = not unit.slots[stretch.slot].spec.partial_gradient
                if whole and self.holders[stretch.copies].rank > 0:
                    grad.zero_()
                shared[stretch.copies].append(grad)
        for count, grads in sorted(shared.items()):
            joined = torch.cat(grads)
            self.holders[count].all_reduce(joined)
            torch._foreach_copy_(grads, joined.split([len(grad) for grad in grads]))
        for grad in tied:
            self.ends.all_reduce(grad)


def ranges_of(stretches: Sequence[Stretch]) -> Ranges:
    return tuple((stretch.start, stretch.stop) for stretch in stretches)
