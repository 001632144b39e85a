"""The programs in a model of NCCL's streams, where a receive is a kernel that spins on SMs.

A rank has a stream for compute, and one for each neighbour. A transfer's kernel starts once both
have reached it, and ends a fixed time after the kernels of both ends have started.
"""

from collections import defaultdict

import pytest

from megazero.pipeline.actions import Compute, Pass, Receive, Send
from megazero.pipeline.schedules import make_schedule
from megazero.pipeline.simulator import add_transfers, simulate

TRANSFER = 0.01  # Of a forward pass.


def costs(schedule):
    split = any(action.kind is Pass.WEIGHTS for action in schedule[0])
    return lambda action: 2 if action.kind is Pass.BACKWARD and not split else 1


def play(programs, cost, transfer):
    """The step's length, and for each rank the share of its compute beside a spinning receive."""
    starts, ends = {}, {}  # Of the kernels by (rank, data), and of the transfers by data.
    passes, spins = defaultdict(list), defaultdict(list)

    def run(rank):
        """As `run_program` does. Yields for as long as it needs a peer's times."""
        clock, last, last_send = 0.0, {}, {}

        def end_of(data):
            while data is not None and data not in ends:
                yield
            return ends.get(data, 0.0)

        received = {action.feeds for action in programs[rank] if isinstance(action, Receive)}
        for action in programs[rank]:
            if isinstance(action, Compute):
                start = max(clock, (yield from end_of(action if action in received else None)))
                clock = start + cost(action)
                passes[rank].append((start, clock))
                continue
            peer, data = action.peer, action.feeds
            if isinstance(action, Send):
                clock = max(clock, (yield from end_of(last_send.get(peer))))
                last_send[peer] = data
            starts[rank, data] = max(clock, (yield from end_of(last.get(peer))))
            last[peer] = data
            if (peer, data) in starts:
                ends[data] = max(starts[rank, data], starts[peer, data]) + transfer

    running = [run(rank) for rank in range(len(programs))]
    for _ in range(sum(map(len, programs))):
        running = [each for each in running if next(each, True) is None]
    assert not running
    for rank, program in enumerate(programs):
        for action in program:
            if isinstance(action, Receive):
                spins[rank].append((starts[rank, action.feeds], starts[action.peer, action.feeds]))

    def share(rank):
        beside = (
            max(0, min(end, stop) - max(start, begin))
            for start, end in passes[rank]
            for begin, stop in spins[rank]
        )
        return sum(beside) / sum(end - start for start, end in passes[rank])

    return max(spans[-1][1] for spans in passes.values()), list(map(share, range(len(programs))))


def test_the_model_sees_a_receive_that_is_posted_a_pass_early():
    first, second = ([Compute(Pass.FORWARD, stage, micro) for micro in (0, 1)] for stage in (0, 1))
    sender = [first[0], Send(1, second[0]), first[1], Send(1, second[1])]
    receiver = [Receive(0, second[0]), Receive(0, second[1]), *second]
    assert play([sender, receiver], lambda _: 1, 0) == (3, [0, 0.5])


@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 8), (4, 16), (8, 32)])
@pytest.mark.parametrize(
    ("name", "chunks", "most"),
    [("1f1b", 1, 0), ("gpipe", 1, 0), ("zero-bubble", 1, 0.05), ("interleaved", 2, 0.27)],
)
def test_receives_spin_beside_little_compute_and_cost_little_time(
    name, chunks, most, ranks, micro_batches
):
    schedule = make_schedule(name, ranks, chunks, micro_batches)
    programs, cost = add_transfers(schedule), costs(schedule)
    ideal = max(span.end for span in simulate(schedule, cost).values())
    length, shares = play(programs, cost, TRANSFER)
    assert max(shares) <= most
    assert length <= (1 + TRANSFER) * ideal
    assert play(programs, cost, 0)[0] == ideal
