"""Real jobs that are unusual, and healthy. test_decisions.py has those that are slow."""

import os
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist  # noqa: TID251

from megazero.distributed.rendezvous import leave
from megazero.distributed.topology import Topology
from megazero.distributed.watchdog.flight_recorder import FlightRecorder
from megazero.distributed.watchdog.observer import Observer
from megazero.distributed.watchdog.processes import process_state
from megazero.distributed.watchdog.watchdog import Watchdog
from tests.distributed.watchdog.jobs import await_heartbeat, run_job, run_jobs
from tests.ranks import run_ranks


def _end_one_by_one(rank, first):
    """Two topologies in a process group of the script's own, and no call to `leave`."""
    dist.init_process_group("gloo")
    topologies = Topology(), Topology(pipeline=3)
    pids = topologies[0].world.all_gather_object(os.getpid())
    topologies[1].world.barrier()
    assert topologies[0].watchdog is topologies[1].watchdog
    while rank != first and process_state(pids[first]) != "gone":
        time.sleep(0.05)


def _destroy_own_group(rank):
    dist.init_process_group("gloo")
    Topology().world.barrier()
    time.sleep(rank)
    dist.destroy_process_group()
    while threading.active_count() > 1:  # The watchdog's threads must end by themselves.
        time.sleep(0.05)


def _bad_argument(rank):
    topology = Topology()
    with pytest.raises(RuntimeError, match="Invalid scalar type"):
        topology.world.all_reduce(torch.zeros(1, dtype=torch.uint16))
    leave()


def _become_busy(rank):
    watchdog = Watchdog.start(dist.HashStore(), 0, 1, timeout=600)
    watchdog._monitor._period = 600  # No heartbeat but those that are asked for.
    watchdog.step = 1
    watchdog._monitor.publish()
    await_heartbeat(watchdog, lambda status: status.step == 1)
    with watchdog.busy("saving"):
        await_heartbeat(watchdog, lambda status: status.busy == "saving")
    watchdog.leave()


@pytest.fixture(scope="module")
def outcomes():
    return run_jobs(
        {
            "host first": partial(run_job, 3, _end_one_by_one, 0, launcher_hosts=False),
            "host last": partial(run_job, 3, _end_one_by_one, 2, launcher_hosts=False),
            "destroyed": partial(run_job, 2, _destroy_own_group, launcher_hosts=False),
            "bad argument": partial(run_job, 2, _bad_argument),
            "busy": partial(run_job, 1, _become_busy),
        }
    )


def _output(outcome):
    assert set(outcome.statuses) == {0}, outcome.output
    assert "stalled" not in outcome.output
    return outcome.output


@pytest.mark.parametrize("name", ["host first", "host last", "destroyed"])
def test_a_script_ends_in_silence(outcomes, name):
    assert _output(outcomes[name]) == ""


def test_an_error_that_no_peer_caused_reaches_the_caller(outcomes):
    assert "Traceback" not in _output(outcomes["bad argument"])


def test_busy_sends_a_heartbeat_before_the_work_can_take_the_gil(outcomes):
    assert _output(outcomes["busy"]) == ""


def _labels_around_a_compilation():
    observer = Observer(FlightRecorder(print))
    labels = [observer.look().busy]

    def backend(graph, inputs):
        labels.append(observer.look().busy)
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    return [*labels, observer.look().busy]


def test_compilation_is_recognised_without_being_declared():
    assert run_ranks(1, _labels_around_a_compilation) == [[None, "compiling", None]]


def test_one_process_has_the_same_calls_and_no_thread():
    before = threading.active_count()
    watchdog = Topology().watchdog
    with watchdog.busy("saving"):
        assert not watchdog.termination_requested
    assert threading.active_count() == before
