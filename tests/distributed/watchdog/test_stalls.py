"""One rank goes wrong; the job must end in time, and name it."""

import ctypes
import os
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch

from megazero.distributed.rendezvous import init_distributed
from megazero.distributed.topology import Topology
from megazero.distributed.watchdog.monitor import STALLED_STATUS
from megazero.distributed.watchdog.processes import process_state
from tests.distributed.watchdog.jobs import mark_fault, run_job, run_jobs

TIMEOUT = 2


def _train(rank, culprit, fault, layout=(1, 1), timeout=TIMEOUT):
    init_distributed(timeout=timedelta(seconds=timeout))
    topology = Topology(*layout)
    pipeline = topology.pipeline
    for step in range(1, 10_000):
        topology.watchdog.step = step
        if step == 3 and rank == culprit:
            time.sleep(0.6)  # A heartbeat carries the step.
            mark_fault()
            if fault(topology):
                continue
        if pipeline.rank > 0:
            pipeline.start_receive(torch.empty(6), pipeline.rank - 1).wait()
        topology.tensor.all_reduce(torch.ones(4))
        if pipeline.rank < pipeline.size - 1:
            pipeline.start_send(torch.ones(6), pipeline.rank + 1).wait()
        topology.data.all_reduce(torch.ones(8))
        time.sleep(0.01)


def _freeze(topology):
    os.kill(os.getpid(), signal.SIGSTOP)


def _freeze_while_busy(topology):
    with topology.watchdog.busy("saving"):
        _freeze(topology)


def _keep_the_lock(topology):
    ctypes.PyDLL(None).sleep(600)


def _loop_in_python(topology):
    while True:
        time.sleep(0.01)


def _die(topology):
    os.kill(os.getpid(), signal.SIGKILL)


def _die_and_signal(rank):
    """As torchrun does, to ranks that have not asked to catch SIGTERM, and wait for nobody."""
    pids = Topology().world.all_gather_object(os.getpid())
    time.sleep(1)
    if rank == 0:
        mark_fault()
        os.kill(pids[1], signal.SIGKILL)
        while process_state(pids[1]) != "gone":
            time.sleep(0.05)
        for pid in (pids[2], pids[0]):
            os.kill(pid, signal.SIGTERM)
    time.sleep(600)


def _terminate(topology):
    signal.raise_signal(signal.SIGTERM)


def _fail_under_the_launcher(topology):
    topology.watchdog.leave(excused=True)
    os._exit(2)


def _exit(topology):
    raise SystemExit(0)


def _save_alone(topology):
    with topology.watchdog.busy("saving"):
        topology.world.barrier()


def _reduce(elements, dtype, reduction, topology):
    topology.data.all_reduce(torch.ones(elements, dtype=dtype), reduction)
    return True


def _broadcast(topology):
    topology.data.broadcast(torch.ones(8))
    return True


def _send_less(topology):
    topology.pipeline.start_send(torch.ones(5), 1).wait()
    return True


def _disagree_and_end(rank):
    Topology().data.all_reduce(torch.ones(8, dtype=torch.int32 if rank == 1 else torch.float32))


MISMATCHES = {
    "larger": (partial(_reduce, 4096, torch.float32, "sum"), "all_reduce (sum) of 4096 float32"),
    "smaller": (partial(_reduce, 1, torch.float32, "sum"), "all_reduce (sum) of 1 float32"),
    "dtype": (partial(_reduce, 8, torch.int32, "sum"), "all_reduce (sum) of 8 int32"),
    "reduction": (partial(_reduce, 8, torch.float32, "max"), "all_reduce (max) of 8 float32"),
    "kind": (_broadcast, "broadcast of 8 float32 from rank 0"),
}


@pytest.fixture(scope="module")
def outcomes():
    def job(count, *args, **options):
        return partial(run_job, count, _train, *args, **options)

    return run_jobs(
        {
            "frozen": job(4, 0, _freeze, (2, 2), frozen=[0]),
            "frozen while busy": job(2, 1, _freeze_while_busy, frozen=[1]),
            "lock": job(3, 1, _keep_the_lock, frozen=[1]),
            "frozen host": job(2, 0, _freeze, frozen=[0], launcher_hosts=False),
            "looping": job(8, 2, _loop_in_python, (2, 2)),
            "other group": job(4, 0, _save_alone, (2, 1)),
            # These need no timeout to pass.
            "dead": job(4, 3, _die, (2, 1), 600),
            "dead host": job(2, 0, _die, (1, 1), 600, launcher_hosts=False),
            "exited": job(3, 1, _exit, (1, 1), 600),
            "terminated": job(2, 1, _terminate, (1, 1), 600),
            "excused": job(2, 1, _fail_under_the_launcher, (1, 1), 600),
            "signalled": partial(run_job, 3, _die_and_signal),
            "same group": job(2, 0, _save_alone, (1, 1), 600),
            "message": job(2, 0, _send_less, (1, 2), 600),
            "last": partial(run_job, 3, _disagree_and_end),
            **{name: job(3, 1, fault, (1, 1), 600) for name, (fault, _) in MISMATCHES.items()},
        }
    )


def _headline(outcome, culprit):
    assert outcome.headline.startswith(f"megazero: stalled: rank {culprit} (tensor "), (
        outcome.output
    )
    others = [status for rank, status in enumerate(outcome.statuses) if rank != culprit]
    assert others == [STALLED_STATUS] * len(others), outcome.output
    assert outcome.seconds < TIMEOUT + 10
    assert "Traceback" not in outcome.output
    return outcome.headline


def test_a_frozen_rank_0_is_named_and_not_those_who_wait_for_it(outcomes):
    headline = _headline(outcomes["frozen"], 0)
    assert "frozen by a signal" in headline
    assert "at step 3" in headline
    assert outcomes["frozen"].seconds > TIMEOUT


def test_being_busy_does_not_excuse_a_frozen_rank(outcomes):
    assert "frozen by a signal" in _headline(outcomes["frozen while busy"], 1)


def test_a_rank_that_keeps_pythons_lock_is_named(outcomes):
    headline = _headline(outcomes["lock"], 1)
    assert "Python's lock" in headline
    assert "ranks 0, 2 wait for it in all_reduce (sum) of 8 float32" in headline
    assert "operation 3 of the data group at step 3" in headline


def test_waits_are_followed_across_groups_and_stages(outcomes):
    outcome = outcomes["looping"]
    assert "rank 2 (tensor 0, data 1, pipeline 0) has not communicated" in _headline(outcome, 2)
    assert outcome.statuses[2] == STALLED_STATUS
    assert "from rank 3 to rank 7, operation 3 of the pipeline group" in outcome.output
    stacks = outcome.output.split("  stack of ")[1:]
    assert stacks[0].startswith("rank 2,")
    assert "in _loop_in_python" in stacks[0]
    assert any(stack.startswith("ranks 6-7,") for stack in stacks)


def test_a_collective_that_one_rank_calls_in_another_group_is_named(outcomes):
    outcome = outcomes["other group"]
    assert "of the world group at step 3, which its peers do not join" in _headline(outcome, 0)
    assert "in _save_alone" in outcome.output


def test_between_two_ranks_the_one_that_breaks_the_routine_is_named(outcomes):
    assert "issued all_reduce (sum) of 1 float32" in _headline(outcomes["same group"], 0)


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_different_collective_is_named_at_once(outcomes, name):
    assert _headline(outcomes[name], 1).endswith(
        f"issued {MISMATCHES[name][1]} as operation 3 of the data group at step 3, "
        "where ranks 0, 2 issued all_reduce (sum) of 8 float32"
    )
    assert outcomes[name].statuses[1] == STALLED_STATUS


def test_a_message_shorter_than_its_buffer_is_caught(outcomes):
    assert "issued send/receive of 5 float32" in _headline(outcomes["message"], 0)


def test_a_mismatch_in_a_scripts_last_operation_is_caught(outcomes):
    assert "rank 1 (tensor 0, data 1, pipeline 0) issued" in outcomes["last"].headline
    assert STALLED_STATUS in outcomes["last"].statuses


def test_a_dead_rank_is_named_at_once(outcomes):
    assert "died" in _headline(outcomes["dead"], 3)


def test_sigterm_after_a_death_names_the_dead_rank(outcomes):
    assert "died" in _headline(outcomes["signalled"], 1)


def test_sigterm_still_ends_a_rank_that_does_not_catch_it(outcomes):
    assert "has exited after SIGTERM at step 3" in _headline(outcomes["terminated"], 1)
    assert outcomes["terminated"].statuses[1] == -signal.SIGTERM


def test_a_failure_that_the_launcher_explains_ends_the_others_in_silence(outcomes):
    assert (outcomes["excused"].statuses, outcomes["excused"].output) == ([STALLED_STATUS, 2], "")


def test_a_rank_that_exits_early_is_named_at_once(outcomes):
    assert "has exited at step 3" in _headline(outcomes["exited"], 1)


@pytest.mark.parametrize("name", ["dead host", "frozen host"])
def test_losing_the_rank_that_hosts_the_store_is_said(outcomes, name):
    assert "the store's host (127.0.0.1:" in _headline(outcomes[name], 0)
