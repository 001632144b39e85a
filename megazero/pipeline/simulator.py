"""Times a schedule, places its transfers, and proves that they cannot deadlock."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from megazero.pipeline.actions import Compute, Pass, Programs, Receive, Schedule, Send


class DeadlockError(RuntimeError):
    pass


@dataclass(frozen=True)
class Span:
    start: float
    end: float


def simulate(schedule: Schedule, cost: Callable[[Compute], float]) -> dict[Compute, Span]:
    """When each action runs, if each starts as soon as its rank and its input are ready."""
    stages = _stage_count(schedule)
    spans: dict[Compute, Span] = {}
    clocks, positions = [0.0] * len(schedule), [0] * len(schedule)
    while len(spans) < sum(map(len, schedule)):
        before = len(spans)
        for rank, actions in enumerate(schedule):
            while positions[rank] < len(actions):
                action = actions[positions[rank]]
                needs = _needs(action, stages)
                if any(need not in spans for need in needs):
                    break
                start = max([clocks[rank], *(spans[need].end for need in needs)])
                clocks[rank] = start + cost(action)
                spans[action] = Span(start, clocks[rank])
                positions[rank] += 1
        if len(spans) == before:
            raise _deadlock([list(actions) for actions in schedule], positions)
    return spans


def add_transfers(schedule: Schedule) -> Programs:
    """Programs that are safe even if every send blocks and messages are matched only by order.

    All actions are put in one global order, by simulated finishing time. Every rank follows that
    order, so the earliest unfinished action can always run. Passes that end together come first,
    and then their transfers. A receive is a kernel that spins until its data comes, and takes SMs
    from the compute beside it: so it goes before a pass only if its data is due during that pass.
    """
    ranks, stages = len(schedule), _stage_count(schedule)
    split = any(action.kind is Pass.WEIGHTS for action in schedule[0])
    spans = simulate(schedule, lambda a: 2 if a.kind is Pass.BACKWARD and not split else 1)
    programs: Programs = [[] for _ in schedule]
    order = sorted(spans, key=lambda action: (spans[action].end, action.stage))
    for _, group in groupby(order, key=lambda action: spans[action].end):
        together = list(group)
        for action in together:
            programs[action.stage % ranks].append(action)
        for action in together:
            if consumer := action.consumer(stages):
                rank, peer = action.stage % ranks, consumer.stage % ranks
                programs[rank].append(Send(peer, consumer))
                programs[peer].append(Receive(rank, consumer))
    prove(programs)
    return programs


def prove(programs: Programs) -> None:
    """Run the programs as NCCL might at worst: a send and its receive must meet."""
    positions = [0] * len(programs)

    def current(rank: int) -> object:
        return programs[rank][positions[rank]] if positions[rank] < len(programs[rank]) else None

    moved = True
    while moved:
        moved = False
        for rank in range(len(programs)):
            while True:
                action = current(rank)
                if isinstance(action, Send) and current(action.peer) == Receive(rank, action.feeds):
                    positions[action.peer] += 1
                elif not isinstance(action, Compute):
                    break
                positions[rank] += 1
                moved = True
    if any(current(rank) for rank in range(len(programs))):
        raise _deadlock(programs, positions)


def _stage_count(schedule: Schedule) -> int:
    return 1 + max(action.stage for actions in schedule for action in actions)


def _needs(action: Compute, stages: int) -> list[Compute]:
    stage, micro = action.stage, action.micro
    if action.kind is Pass.FORWARD:
        return [Compute(Pass.FORWARD, stage - 1, micro)] if stage else []
    if action.kind is Pass.WEIGHTS:
        return [Compute(Pass.BACKWARD, stage, micro)]
    later = [Compute(Pass.BACKWARD, stage + 1, micro)] if stage + 1 < stages else []
    return [Compute(Pass.FORWARD, stage, micro), *later]


def _deadlock(programs: Programs, positions: list[int]) -> DeadlockError:
    stuck = [
        f"rank {rank} at {program[position]}"
        for rank, (program, position) in enumerate(zip(programs, positions, strict=True))
        if position < len(program)
    ]
    return DeadlockError(f"the pipeline schedule would hang: {'; '.join(stuck)}")
