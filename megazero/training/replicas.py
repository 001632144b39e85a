"""Compares, by checksum, the weights that several ranks hold."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from megazero.distributed.group import Group
from megazero.zero.checksum import checksum
from megazero.zero.param_group import FlatParamGroup
from megazero.zero.replicated import ShardRange
from megazero.zero.state import ShardedState

_Held = list[tuple[str, Tensor]]  # Parameters' names, and this rank's values of them.


def find_drift(state: ShardedState) -> str | None:
    """Collective. Says the same on all ranks: which parameter differs between its copies."""
    state.synchronize()
    topology, odd = state.placement.topology, []
    for kind, group, held in _shared(state):
        if group.size > 1 and held:
            ours = torch.stack([checksum(values).to(topology.device) for _, values in held])
            usual = group.all_gather(ours).cpu().mode(0).values
            odd += [(held[index][0], kind) for index in (ours.cpu() != usual).nonzero()[:1, 0]]
    for rank, theirs in enumerate(topology.world.all_gather_object(odd)):
        for name, kind in theirs:
            return f"{name} differs between {topology.grid.describe(rank)} and its {kind}"
    return None


def _shared(state: ShardedState) -> Iterator[tuple[str, Group, _Held]]:
    """Each group, with what all its members must hold alike."""
    copies = state.replicated

    def in_shards(units: Iterable[FlatParamGroup]) -> list[tuple[ShardRange, tuple[str, Tensor]]]:
        return [
            (span, (unit.specs[span.index].name, unit.weights[span.start : span.stop]))
            for unit in units
            for span in copies.shard_ranges[unit]
        ]

    for axes, placement in {unit.placement.axes: unit.placement for unit in state.units}.items():
        units = [unit for unit in state.units if unit.placement.axes == axes]
        # The all-gathered weights, in the precision that forward uses.
        unsharded: _Held = [
            (sharded.spec.name, sharded.param)
            for unit in units
            if unit.parameters.persistent
            for sharded in unit.sharded_params
        ]
        yield "data-parallel replicas", placement.replicas, [held for _, held in in_shards(units)]
        yield "data-parallel replicas", placement.group, unsharded
    ranges = in_shards(state.units)
    for count, group in copies.replica_groups.items():
        yield "tensor-parallel copies", group, [h for s, h in ranges if s.copies == count]
    yield (
        "tied copy at the pipeline's other end",
        copies.embedding_group,
        [h for s, h in ranges if s.tied],
    )
