"""Which blocks each stage holds."""

import itertools


def balance(blocks: int, stages: int, output_cost: float) -> list[range]:
    """Consecutive blocks for each stage, with the slowest as fast as it can be.

    `output_cost` is the output layer's, in blocks. Ties go to later stages, which keep fewer
    micro-batches alive. Every stage gets a block if there are enough; if not, the last holds only
    the output layer, and then the first only the embedding.
    """
    counts = [1] * stages
    for end in (-1, 0)[: max(0, stages - blocks)]:
        counts[end] = 0
    extra = [0.0] * (stages - 1) + [output_cost]
    for _ in range(blocks - stages):
        counts[min(reversed(range(stages)), key=lambda stage: counts[stage] + extra[stage])] += 1
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]
