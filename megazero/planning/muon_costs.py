"""What Muon's iteration costs the busiest rank of a pipeline stage, once in a step."""

from typing import NamedTuple

from megazero.optim.whole_matrices import ROUND_ELEMENTS, iteration_flops
from megazero.planning.shares import Shares


class MuonCosts(NamedTuple):
    flops: float = 0
    elements: int = 0  # Of the matrices that it works on.
    working: int = 0  # The most bytes that a round takes.


def muon_costs(shares: Shares, rank: int) -> MuonCosts:
    optimizer, layout = shares.config.optimizer, shares.layout
    matrices = [each for block in shares.blocks_of(rank) for each in block.matrices]
    if not matrices:
        return MuonCosts()
    ranks = layout.tensor * layout.zero_size

    def busiest(costs: list[tuple[int, int]]) -> int:
        """A matrix is never divided."""
        return max(sum(cost * count for cost, count in costs) // ranks, max(costs)[0])

    sizes = [(short * long, count) for short, long, count in matrices]
    steps = [(iteration_flops((short, long)), count) for short, long, count in matrices]
    at_once = max(max(sizes)[0], min(ROUND_ELEMENTS, busiest(sizes)))
    # The stack, and beside it two messages, or else two iterates with their Gram matrices.
    working = 4 * at_once * (4 if optimizer.muon_fp32 else 2)
    return MuonCosts(optimizer.muon_steps * busiest(steps), busiest(sizes), working)
