import itertools

import pytest

from megazero.pipeline.actions import Compute, Pass, Receive, Send
from megazero.pipeline.partition import balance
from megazero.pipeline.schedules import forward_only, make_schedule
from megazero.pipeline.simulator import DeadlockError, add_transfers, prove, simulate

SCHEDULES = [("gpipe", 1), ("1f1b", 1), ("zero-bubble", 1), ("interleaved", 2), ("interleaved", 3)]


@pytest.mark.parametrize(("name", "chunks"), SCHEDULES)
def test_every_schedule_does_all_its_work_with_blocking_sends(name, chunks):
    for ranks, micro_batches in itertools.product(range(2, 7), range(1, 20)):
        schedule = make_schedule(name, ranks, chunks, micro_batches)
        kinds = list(Pass) if name == "zero-bubble" else [Pass.FORWARD, Pass.BACKWARD]
        work = itertools.product(kinds, range(ranks * chunks), range(micro_batches))
        assert sorted(map(str, itertools.chain(*schedule))) == sorted(
            str(Compute(*w)) for w in work
        )
        for planned in (schedule, forward_only(schedule)):
            for program, computes in zip(add_transfers(planned), planned, strict=True):
                assert [action for action in program if isinstance(action, Compute)] == computes
                for index, action in enumerate(program):
                    if isinstance(action, Receive):
                        assert action.feeds in program[index:]


@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 4), (4, 8), (4, 12), (8, 32)])
def test_bubbles_equal_the_papers_formulas(ranks, micro_batches):
    def measured(name, chunks, costs):
        schedule = make_schedule(name, ranks, chunks, micro_batches)
        spans = simulate(schedule, lambda action: costs[action.kind.value]).values()
        busy = sum(span.end - span.start for span in spans) / ranks
        return max(span.end for span in spans) / busy - 1

    plain = (ranks - 1) / micro_batches
    assert measured("gpipe", 1, {"F": 1, "B": 2}) == pytest.approx(plain)
    assert measured("1f1b", 1, {"F": 1, "B": 2}) == pytest.approx(plain)
    for chunks in (2, 3):
        assert measured("interleaved", chunks, {"F": 1, "B": 2}) == pytest.approx(plain / chunks)
    for f, b, w in [(1, 1, 1), (5, 6, 4)]:
        expected = plain * (f + b - w) / (f + b + w)
        assert measured("zero-bubble", 1, {"F": f, "B": b, "W": w}) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["1f1b", "zero-bubble"])
def test_no_rank_holds_more_micro_batches_than_there_are_stages(name):
    release = Pass.WEIGHTS if name == "zero-bubble" else Pass.BACKWARD
    for actions in make_schedule(name, 4, 1, 16):
        changes = [(a.kind is Pass.FORWARD) - (a.kind is release) for a in actions]
        assert max(itertools.accumulate(changes)) <= 4


def test_the_proof_rejects_two_ranks_that_both_send_first():
    ahead, back = Compute(Pass.FORWARD, 1, 1), Compute(Pass.BACKWARD, 0, 0)
    with pytest.raises(DeadlockError, match="rank 0 at Send"):
        prove([[Send(1, ahead), Receive(1, back)], [Send(0, back), Receive(0, ahead)]])


def test_the_proof_rejects_messages_in_the_wrong_order():
    first, second = (Compute(Pass.FORWARD, 1, micro) for micro in range(2))
    with pytest.raises(DeadlockError):
        prove([[Send(1, first), Send(1, second)], [Receive(0, second), Receive(0, first)]])


def test_the_simulator_rejects_a_backward_before_its_forward():
    with pytest.raises(DeadlockError):
        simulate([make_schedule("gpipe", 1, 1, 1)[0][::-1]], lambda _: 1)


@pytest.mark.parametrize("output_cost", [0, 0.4, 1.5, 9])
def test_no_other_split_has_a_faster_slowest_stage(output_cost):
    def slowest(counts):
        return max(*counts[:-1], counts[-1] + output_cost)

    for blocks, stages in [(5, 2), (7, 3), (12, 4), (3, 3)]:
        ranges = balance(blocks, stages, output_cost)
        assert list(itertools.chain(*ranges)) == list(range(blocks))
        splits = itertools.product(range(1, blocks), repeat=stages)
        best = min(slowest(counts) for counts in splits if sum(counts) == blocks)
        assert slowest([len(stage) for stage in ranges]) == best
