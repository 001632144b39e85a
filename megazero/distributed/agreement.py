"""Checks that all ranks have the same model and settings, before they can hang or diverge."""

import hashlib
from collections.abc import Mapping

from megazero.distributed.topology import Topology
from megazero.errors import UsageError


def require_agreement(topology: Topology, ours: Mapping[str, str]) -> None:
    """Collective. `ours` maps each parameter or setting to its value here. The order counts too."""
    world = topology.world
    digests = world.all_gather_object(hashlib.sha256(repr(ours).encode()).hexdigest()[:16])
    if len(set(digests)) == 1:
        return
    rank = next(rank for rank, theirs in enumerate(digests) if theirs != digests[0])
    first, other = world.broadcast_object(ours), world.broadcast_object(ours, rank)
    differences = [
        f"{what} is {first.get(what, 'absent')} on rank 0, and {other.get(what, 'absent')} on "
        f"{topology.grid.describe(rank)}"
        for what in first | other
        if first.get(what) != other.get(what)
    ] or [f"{topology.grid.describe(rank)} has its parameters in another order than rank 0"]
    more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
    raise UsageError(
        f"the ranks were started with different models or settings: "
        f"{'; '.join(differences[:3])}{more}"
    )
