"""What the watchdog decides, and when, by a simulated clock. The bounds are docs/failures.md's."""

from functools import partial

import pytest

from megazero.distributed.watchdog.diagnosis import STARVATION_SECONDS
from megazero.distributed.watchdog.stall_check import JobInfo
from megazero.distributed.watchdog.status import Status, Wait
from megazero.distributed.watchdog.store_loss import StoreHost, diagnose_store_loss
from tests.distributed.watchdog.simulation import Job

TIMEOUT = 20
AT_THE_TIMEOUT, AT_ONCE = (TIMEOUT, TIMEOUT + 10), (0, 2)


def train(rank, culprit, fault):
    """At step 3 the culprit runs `fault` in place of the step."""
    stages = rank.members("pipeline")
    stage = stages.index(rank.rank)
    for step in range(1, 1000):
        rank.recorder.begin_step(step)
        yield from rank.compute(0.5)
        if (step, rank.rank) == (3, culprit):
            rank.job.fault_at = rank.job.now
            if (yield from fault(rank)) == "exit":
                return
            continue
        if stage > 0:
            yield from rank.run("pipeline", "receive", 6, peer=stage - 1)
        yield from rank.run("tensor", elements=4)
        if stage < len(stages) - 1:
            yield from rank.run("pipeline", "send", 6, peer=stage + 1)
        yield from rank.run("data")


@pytest.fixture
def diagnosis(capfd):
    """Checks that all ranks that can end do so within `bounds` of the fault. Returns the text."""

    def run(culprit, fault, bounds, **layout):
        job = Job(partial(train, culprit=culprit, fault=fault), TIMEOUT, **layout).run(3 * TIMEOUT)
        output = capfd.readouterr().err
        assert f"megazero: stalled: rank {culprit} " in output
        for rank in job.ranks:
            if rank.rank != culprit or rank.stalled_at:
                assert bounds[0] <= rank.stalled_at - job.fault_at <= bounds[1], output
        return output[output.index("megazero: stalled") :]

    return run


def headline(text):
    return text.partition("\n")[0]


def freeze(rank):
    return rank.halt("stopped")


def test_a_frozen_rank_0_is_named_and_not_those_who_wait_for_it(diagnosis):
    text = diagnosis(0, freeze, AT_THE_TIMEOUT, tensor=2, pipeline=2)
    assert "at step 3: its process is frozen by a signal" in headline(text)
    assert text.count("megazero: stalled") == 1


def test_being_busy_does_not_excuse_a_frozen_rank(diagnosis):
    text = diagnosis(1, lambda rank: rank.busy("saving", freeze(rank)), AT_THE_TIMEOUT, data=2)
    assert "frozen by a signal" in headline(text)


def test_a_rank_that_holds_the_gil_is_named(diagnosis):
    line = headline(diagnosis(1, lambda rank: rank.halt("running"), AT_THE_TIMEOUT, data=3))
    assert "its process is in a call that holds the GIL" in line
    assert "ranks 0, 2 wait for it in all_reduce (sum) of 8 float32" in line
    assert "operation 3 of the data group at step 3" in line


def test_each_machine_prints_the_silence_of_a_rank_that_it_cannot_see(diagnosis):
    text = diagnosis(1, freeze, AT_THE_TIMEOUT, data=3, per_machine=1)
    assert text.count("it is frozen, dead or cut off") == 2


def test_waits_are_followed_across_groups_and_stages(diagnosis):
    text = diagnosis(2, lambda rank: rank.compute(), AT_THE_TIMEOUT, tensor=2, data=2, pipeline=2)
    assert "rank 2 has not communicated" in headline(text)
    assert "from rank 3 to rank 7, operation 3 of the pipeline group" in text


def test_a_collective_that_one_rank_calls_in_another_group_is_named(diagnosis):
    def save_alone(rank):
        return rank.busy("saving", rank.run("world"))

    text = diagnosis(0, save_alone, AT_THE_TIMEOUT, tensor=2, data=2)
    assert "of the world group at step 3, which its peers do not join" in headline(text)


MISMATCHES = {
    "all_reduce (sum) of 4096 float32": {"elements": 4096},
    "all_reduce (sum) of 1 float32": {"elements": 1},
    "all_reduce (sum) of 8 int32": {"dtype": "int32"},
    "all_reduce (max) of 8 float32": {"how": "max"},
    "broadcast of 8 float32 from rank 0": {"kind": "broadcast", "peer": 0},
}


@pytest.mark.parametrize("signature", MISMATCHES)
def test_a_different_collective_is_named_at_once(diagnosis, signature):
    text = diagnosis(1, lambda rank: rank.run("data", **MISMATCHES[signature]), AT_ONCE, data=3)
    assert headline(text).endswith(
        f"issued {signature} as operation 3 of the data group at step 3, "
        "where ranks 0, 2 issued all_reduce (sum) of 8 float32"
    )


@pytest.mark.parametrize("culprit", [0, 1])
def test_between_two_ranks_the_one_that_breaks_the_routine_is_named(diagnosis, culprit):
    text = diagnosis(culprit, lambda rank: rank.run("data", elements=1), AT_ONCE, data=2)
    assert f"rank {culprit} issued all_reduce (sum) of 1 float32" in headline(text)


def test_a_message_shorter_than_its_buffer_is_caught(diagnosis):
    text = diagnosis(0, lambda rank: rank.run("pipeline", "send", 5, peer=1), AT_ONCE, pipeline=2)
    assert "issued send/receive of 5 float32" in headline(text)


def test_a_dead_rank_is_named_at_once(diagnosis):
    text = diagnosis(3, lambda rank: rank.halt("gone"), AT_ONCE, tensor=2, data=2)
    assert "died" in headline(text)


def test_a_rank_that_exits_early_is_named_at_once(diagnosis):
    def leave(rank):
        yield from ()
        return "exit"

    assert "has exited at step 3" in headline(diagnosis(1, leave, AT_ONCE, data=3))


@pytest.fixture
def notices(capfd):
    """Runs `work` between two collectives. Checks that the job ends well, and returns the text."""

    def run(work, timeout=TIMEOUT, **layout):
        def program(rank):
            yield from rank.run("world")
            yield from work(rank)
            yield from rank.run("world")

        job = Job(program, timeout, **layout).run(10 * TIMEOUT)
        output = capfd.readouterr().err
        assert {(rank.state, rank.stalled_at) for rank in job.ranks} == {("gone", None)}, output
        return output

    return run


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_a_wait_for_a_busy_rank_is_reported_and_goes_on(notices, holds_the_gil):
    def work(rank):
        if rank.rank == 1:
            slow = partial(rank.halt, "running") if holds_the_gil else rank.compute
            yield from rank.busy("building an index", slow(3 * TIMEOUT))
            yield from rank.compute(TIMEOUT / 2)  # The others' wait is long, but this delay is not.

    assert "megazero: waiting: rank 1 is building an index; ranks 0, 2" in notices(work, data=3)


def test_a_job_that_is_slow_everywhere_is_reported_and_goes_on(notices):
    output = notices(lambda rank: rank.compute((3 + rank.rank / 2) * TIMEOUT), data=2)
    assert "nor has any other" in output


def test_a_long_wait_for_ranks_that_make_progress_is_no_stall(notices):
    def relay(rank):
        for _ in range(3 * TIMEOUT if rank.rank < 2 else 0):
            yield from rank.compute(1)
            yield from rank.run("pipeline", ("send", "receive")[rank.rank], peer=1 - rank.rank)

    notices(relay, pipeline=3)


@pytest.mark.parametrize(("timeout", "seconds"), [(1, STARVATION_SECONDS - 1), (20, 19)])
def test_a_rank_that_is_starved_for_less_than_the_limit_goes_on(notices, timeout, seconds):
    notices(lambda rank: rank.halt("stopped", seconds) if rank.rank == 1 else (), timeout, data=3)


def test_time_in_which_the_whole_job_was_suspended_does_not_count(notices):
    def work(rank):
        yield from rank.compute(1 + rank.rank)
        if rank.rank == 1:  # Rank 0 waits for it by now.
            for each in rank.job.ranks:
                each.resumes_at = rank.job.now + 5 * TIMEOUT
            yield from rank.compute(5 * TIMEOUT + 2)

    assert notices(work, data=2) == ""


def test_a_stop_request_reaches_every_rank():
    job = Job(partial(train, culprit=None, fault=None), TIMEOUT, data=3).run(1)
    job.ranks[2].stop.request("SIGUSR1")
    assert [rank.stop.cause for rank in job.run(2).ranks] == ["SIGUSR1"] * 3


def store_loss(seconds, waited, *, rank_0_hosts=True, dead=(), closed=False, **fields):
    waits = [Wait("1/0", 9, "data", "all_reduce", 5, waited)] if waited else []
    host, status = StoreHost("node0:29500", rank_0_hosts), Status("node1", waits=waits, **fields)
    return diagnose_store_loss(JobInfo(1, 2, TIMEOUT), host, status, seconds, dead, closed=closed)


def test_without_the_store_a_rank_ends_only_if_it_is_stuck_itself():
    assert store_loss(TIMEOUT - 1, TIMEOUT - 1) is None
    assert store_loss(9 * TIMEOUT, TIMEOUT - 1).text.startswith("waiting: rank 0 does not answer")
    assert not store_loss(9 * TIMEOUT, TIMEOUT - 1).is_stall
    loss = store_loss(TIMEOUT + 1, TIMEOUT)
    assert loss.is_stall
    assert loss.text == (
        "stalled: rank 0 does not answer, and was the store's host (node0:29500); "
        "rank 1 stops in all_reduce, operation 9 of the data group at step 5"
    )


def test_a_rank_that_is_cut_off_from_the_launchers_store_names_itself():
    loss = store_loss(TIMEOUT + 1, TIMEOUT, rank_0_hosts=False)
    assert loss.text.startswith("stalled: rank 1 has lost the store's host (node0:29500) for 21 s")


def test_a_failed_operation_needs_no_timeout_once_the_store_is_gone():
    assert store_loss(0, 0.1, dead={0}, error="reset").text.startswith("stalled: rank 0 died")


def test_a_rank_may_outlive_a_store_that_rank_0_has_closed():
    assert store_loss(9 * TIMEOUT, 0, closed=True) is None
