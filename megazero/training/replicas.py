"""Compares, by checksum, the weights that several ranks hold."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megazero.distributed.group import Group
from megazero.sharding.randomness import mix
from megazero.zero.state import ShardedState

_PIECE = 2**22  # Elements hashed at a time.

_Held = list[tuple[str, Tensor]]  # Parameters' names, and this rank's flat values of them.


def find_drift(state: ShardedState) -> str | None:
    """Collective. Says the same on all ranks: which parameter differs between its copies."""
    state.synchronize()
    topology, odd = state.placement.topology, []
    for kind, group, held in _shared(state):
        if group.size > 1 and held:
            ours = torch.stack([_checksum(values).to(topology.device) for _, values in held])
            usual = group.all_gather(ours).cpu().mode(0).values
            odd += [(held[index][0], kind) for index in (ours.cpu() != usual).nonzero()[:1, 0]]
    for rank, theirs in enumerate(topology.world.all_gather_object(odd)):
        for name, kind in theirs:
            return f"{name} differs between {topology.grid.describe(rank)} and its {kind}"
    return None


def _shared(state: ShardedState) -> Iterator[tuple[str, Group, _Held]]:
    """Each group, with what all its members must hold alike."""
    placement, copies = state.placement, state.replicated
    stretches = [
        (span, (unit.sharded_params[span.index].spec.name, unit.weights[span.start : span.stop]))
        for unit in state.units
        for span in copies.shard_ranges[unit]
    ]
    # The gathered weights, in the precision that forward uses.
    wholes: _Held = [
        (sharded.spec.name, sharded.param.detach().view(-1))
        for unit in state.units
        if unit.parameters.persistent
        for sharded in unit.sharded_params
    ]
    yield "data-parallel replicas", placement.replicas, [held for _, held in stretches]
    yield "data-parallel replicas", placement.topology.data, wholes
    for count, group in copies.holders.items():
        yield "tensor-parallel copies", group, [h for s, h in stretches if s.copies == count]
    yield "tied copy at the pipeline's other end", copies.ends, [h for s, h in stretches if s.tied]


def _checksum(values: Tensor) -> Tensor:
    """Each element is hashed with its place, so that opposite slips do not cancel."""
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for piece in values.view(torch.int32 if values.itemsize == 4 else torch.int16).split(_PIECE):
        places = torch.arange(len(piece), dtype=torch.int32, device=piece.device)
        total += mix(mix(places) + piece).sum()
    return total
