"""One real rank goes wrong; the job must end, and name it.

These cover what needs processes, signals or gloo. test_decisions.py has the rest, and the times.
"""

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
from tests.distributed.watchdog.jobs import await_heartbeat, run_job, run_jobs


def _train(rank, culprit, fault, timeout=None):
    """The default timeout outlasts `run_job`, so a job that ends has not waited for it."""
    topology = Topology()
    for step in range(1, 10_000):
        topology.watchdog.step = step
        if step == 3 and timeout:  # Only now, as the start-up may be slow on a loaded machine.
            init_distributed(timeout=timedelta(seconds=timeout))
        if step == 3 and rank == culprit:
            await_heartbeat(topology.watchdog, lambda status: status.step == 3)
            fault(topology)
        else:
            topology.data.all_reduce(torch.ones(8))
        time.sleep(0.01)


def _loop_in_python(topology):
    while True:
        time.sleep(0.01)


def _freeze(topology):
    os.kill(os.getpid(), signal.SIGSTOP)


def _die(topology):
    os.kill(os.getpid(), signal.SIGKILL)


def _die_and_signal(rank):
    """As torchrun does, to ranks that have not asked to catch SIGTERM, and wait for nobody."""
    topology = Topology()
    checks = topology.watchdog._monitor._checks
    while len(checks.processes()) < 2:
        time.sleep(0.01)
    pids = topology.world.all_gather_object(os.getpid())
    if rank == 0:
        for other in (1, 2):  # Until they have left the collective.
            while not checks._store.check([f"idle/{other}"]):
                time.sleep(0.01)
        os.kill(pids[1], signal.SIGKILL)
        while process_state(pids[1]) != "gone":
            time.sleep(0.05)
        for pid in (pids[2], pids[0]):
            os.kill(pid, signal.SIGTERM)
    checks._store.set(f"idle/{rank}", "")
    time.sleep(600)


def _terminate(topology):
    signal.raise_signal(signal.SIGTERM)


def _fail_under_the_launcher(topology):
    topology.watchdog.leave(excused=True)
    os._exit(2)


def _reduce_more(topology):
    topology.data.all_reduce(torch.ones(4096))


def _disagree_and_end(rank):
    Topology().data.all_reduce(torch.ones(8, dtype=torch.int32 if rank == 1 else torch.float32))


@pytest.fixture(scope="module")
def outcomes():
    def job(count, *args, **options):
        return partial(run_job, count, _train, *args, **options)

    return run_jobs(
        {
            "looping": job(3, 2, _loop_in_python, 1),
            "frozen host": job(2, 0, _freeze, 1, frozen=[0], launcher_hosts=False),
            "dead": job(3, 2, _die),
            "dead host": job(2, 0, _die, launcher_hosts=False),
            "terminated": job(2, 1, _terminate),
            "excused": job(2, 1, _fail_under_the_launcher),
            "signalled": partial(run_job, 3, _die_and_signal),
            "larger": job(3, 1, _reduce_more),
            "last": partial(run_job, 3, _disagree_and_end),
        }
    )


def _headline(outcome, culprit):
    assert outcome.headline.startswith(f"megazero: stalled: rank {culprit} (tensor "), (
        outcome.output
    )
    others = [status for rank, status in enumerate(outcome.statuses) if rank != culprit]
    assert others == [STALLED_STATUS] * len(others), outcome.output
    assert "Traceback" not in outcome.output
    return outcome.headline


def test_a_rank_that_is_stuck_in_its_own_code_is_named_with_its_stack(outcomes):
    outcome = outcomes["looping"]
    assert "rank 2 (tensor 0, data 2, pipeline 0) has not communicated" in _headline(outcome, 2)
    assert outcome.statuses[2] == STALLED_STATUS
    own, others = outcome.output.split("  stack of ")[1:]
    assert own.startswith("rank 2,")
    assert "in _loop_in_python" in own
    assert others.startswith("ranks 0-1,")


def test_a_collective_that_makes_gloo_abort_is_named_first(outcomes):
    assert _headline(outcomes["larger"], 1).endswith(
        "issued all_reduce (sum) of 4096 float32 as operation 3 of the data group at step 3, "
        "where ranks 0, 2 issued all_reduce (sum) of 8 float32"
    )
    assert outcomes["larger"].statuses[1] == STALLED_STATUS


def test_a_mismatch_in_a_scripts_last_operation_is_caught(outcomes):
    assert "rank 1 (tensor 0, data 1, pipeline 0) issued" in outcomes["last"].headline
    assert STALLED_STATUS in outcomes["last"].statuses


def test_a_dead_rank_is_named_without_a_timeout(outcomes):
    assert "died" in _headline(outcomes["dead"], 2)


def test_sigterm_after_a_death_names_the_dead_rank(outcomes):
    assert "died" in _headline(outcomes["signalled"], 1)


def test_sigterm_still_ends_a_rank_that_does_not_catch_it(outcomes):
    assert "has exited after SIGTERM at step 3" in _headline(outcomes["terminated"], 1)
    assert outcomes["terminated"].statuses[1] == -signal.SIGTERM


def test_a_failure_that_the_launcher_explains_ends_the_others_in_silence(outcomes):
    assert (outcomes["excused"].statuses, outcomes["excused"].output) == ([STALLED_STATUS, 2], "")


@pytest.mark.parametrize("name", ["dead host", "frozen host"])
def test_losing_the_rank_that_hosts_the_store_is_reported(outcomes, name):
    assert "the store's host (127.0.0.1:" in _headline(outcomes[name], 0)
