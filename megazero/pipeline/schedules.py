"""The schedules. Each works for any number of micro-batches."""

from megazero.config.layout import ScheduleName
from megazero.pipeline.actions import Compute, Pass, Schedule


def make_schedule(name: ScheduleName, ranks: int, chunks: int, micro_batches: int) -> Schedule:
    """`chunks` is how many stages each rank holds: 1 unless interleaved."""
    build = {
        "gpipe": _gpipe,
        "1f1b": _one_forward_one_backward,
        "interleaved": _interleaved,
        "zero-bubble": _zero_bubble,
    }[name]
    return [build(rank, ranks, chunks, micro_batches) for rank in range(ranks)]


def forward_only(schedule: Schedule) -> Schedule:
    return [[action for action in rank if action.kind is Pass.FORWARD] for rank in schedule]


def _alternate(forwards: list[Compute], backwards: list[Compute], warm_up: int) -> list[Compute]:
    steady = forwards[warm_up:]
    pairs = zip(steady, backwards, strict=False)
    return [*forwards[:warm_up], *(a for pair in pairs for a in pair), *backwards[len(steady) :]]


def _passes(kind: Pass, stage: int, micro_batches: int) -> list[Compute]:
    return [Compute(kind, stage, micro) for micro in range(micro_batches)]


def _gpipe(rank: int, ranks: int, chunks: int, micro_batches: int) -> list[Compute]:
    return _passes(Pass.FORWARD, rank, micro_batches) + _passes(Pass.BACKWARD, rank, micro_batches)


def _one_forward_one_backward(
    rank: int, ranks: int, chunks: int, micro_batches: int
) -> list[Compute]:
    forwards = _passes(Pass.FORWARD, rank, micro_batches)
    return _alternate(forwards, _passes(Pass.BACKWARD, rank, micro_batches), ranks - 1 - rank)


def _interleaved(rank: int, ranks: int, chunks: int, micro_batches: int) -> list[Compute]:
    """Narayanan et al. (2021): rounds of micro-batches pass through each chunk in turn.

    A round shorter than the pipeline would stall it, so leftovers lengthen the first rounds.
    """
    rounds = max(1, micro_batches // ranks)
    bounds = [micro_batches - micro_batches * left // rounds for left in range(rounds, -1, -1)]
    stages = range(rank, ranks * chunks, ranks)

    def passes(kind: Pass, order: range) -> list[Compute]:
        return [
            Compute(kind, stage, micro)
            for index in range(rounds)
            for stage in order
            for micro in range(bounds[index], bounds[index + 1])
        ]

    warm_up = (chunks - 1) * bounds[1] + 2 * (ranks - 1 - rank)
    return _alternate(passes(Pass.FORWARD, stages), passes(Pass.BACKWARD, stages[::-1]), warm_up)


def _zero_bubble(rank: int, ranks: int, chunks: int, micro_batches: int) -> list[Compute]:
    """ZB-H1 of Qi et al. (2023): 1F1B, in which rank r puts its weight gradients off r times.

    They then fill the bubble at the end, and no rank holds more than 1F1B's first does.
    """
    weights = _passes(Pass.WEIGHTS, rank, micro_batches)
    actions = []
    for action in _one_forward_one_backward(rank, ranks, chunks, micro_batches):
        actions.append(action)
        if action.kind is Pass.BACKWARD and action.micro >= rank:
            actions.append(weights[action.micro - rank])
    return actions + weights[max(0, micro_batches - rank) :]
