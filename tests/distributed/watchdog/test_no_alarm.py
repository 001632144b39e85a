"""Jobs that are slow or unusual, and sound."""

import ctypes
import os
import signal
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist  # noqa: TID251

from megazero.distributed.rendezvous import init_distributed, leave
from megazero.distributed.topology import Topology
from megazero.distributed.watchdog.diagnosis import STARVATION_SECONDS
from tests.distributed.watchdog.jobs import run_job, run_jobs

TIMEOUT = 1
TOO_LONG = int(STARVATION_SECONDS) + 2  # For a rank with no excuse.


def _topology(**layout):
    init_distributed(timeout=timedelta(seconds=TIMEOUT))
    topology = Topology(**layout)
    topology.world.barrier()
    return topology


def _busy(rank, sleep):
    topology = _topology()
    if rank == 1:
        with topology.watchdog.busy("building an index"):
            sleep()
        time.sleep(TIMEOUT / 2)  # The others' wait is long by now, but this delay is not.
    topology.world.barrier()


def _sleep_with_the_lock():
    ctypes.PyDLL(None).sleep(TOO_LONG + 1)


def _compile_slowly(rank):
    def backend(graph, inputs):
        time.sleep(TOO_LONG)
        return graph

    topology = _topology()
    if rank == 0:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    topology.world.barrier()


def _slow_everywhere(rank):
    topology = _topology()
    time.sleep(TOO_LONG + rank * TIMEOUT / 2)
    topology.world.barrier()


def _long_relay(rank):
    """The last stage waits for longer than the timeout, while the first two get on."""
    pipeline = _topology(pipeline=3).pipeline
    for _ in range(10 * TOO_LONG if rank < 2 else 0):
        time.sleep(0.1)
        start = pipeline.start_send if rank == 0 else pipeline.start_receive
        start(torch.ones(1), 1 - rank).wait()
    pipeline.barrier()


def _starved(rank):
    topology = _topology()
    pids = topology.world.all_gather_object(os.getpid())
    if rank == 0:
        os.kill(pids[1], signal.SIGSTOP)
        threading.Timer(2.5 * TIMEOUT, os.kill, (pids[1], signal.SIGCONT)).start()
    for _ in range(2):
        topology.world.barrier()


def _end_one_by_one(rank, first):
    """Two topologies in a process group of the script's own, and no goodbye."""
    dist.init_process_group("gloo")
    topologies = Topology(), Topology(pipeline=3)
    for topology in topologies:
        topology.world.barrier()
    assert topologies[0].watchdog is topologies[1].watchdog
    time.sleep(0 if rank == first else 1.5)


def _destroy_own_group(rank):
    dist.init_process_group("gloo")
    Topology().world.barrier()
    time.sleep(rank)
    dist.destroy_process_group()
    time.sleep(1)
    assert threading.active_count() == 1


def _bad_argument(rank):
    topology = _topology()
    with pytest.raises(RuntimeError, match="Invalid scalar type"):
        topology.world.all_reduce(torch.zeros(1, dtype=torch.uint16))
    leave()


@pytest.fixture(scope="module")
def outcomes():
    return run_jobs(
        {
            "busy with the lock": partial(run_job, 2, _busy, _sleep_with_the_lock),
            "busy": partial(run_job, 3, _busy, partial(time.sleep, TOO_LONG)),
            "compiling": partial(run_job, 2, _compile_slowly),
            "slow": partial(run_job, 2, _slow_everywhere),
            "relay": partial(run_job, 3, _long_relay),
            "starved": partial(run_job, 3, _starved),
            "host first": partial(run_job, 3, _end_one_by_one, 0, launcher_hosts=False),
            "host last": partial(run_job, 3, _end_one_by_one, 2, launcher_hosts=False),
            "destroyed": partial(run_job, 2, _destroy_own_group, launcher_hosts=False),
            "bad argument": partial(run_job, 2, _bad_argument),
        }
    )


def _output(outcome):
    assert set(outcome.statuses) == {0}, outcome.output
    assert "stalled" not in outcome.output
    return outcome.output


@pytest.mark.parametrize("name", ["busy", "busy with the lock"])
def test_a_wait_for_a_busy_rank_is_said_and_goes_on(outcomes, name):
    notice = "megazero: waiting: rank 1 (tensor 0, data 1, pipeline 0) is building an index; rank"
    assert notice in _output(outcomes[name])


def test_compilation_is_recognised_without_being_declared(outcomes):
    assert "pipeline 0) is compiling; rank 1 waits" in _output(outcomes["compiling"])


def test_a_job_that_is_slow_everywhere_says_so_and_goes_on(outcomes):
    assert "nor has any other" in _output(outcomes["slow"])


@pytest.mark.parametrize("name", ["relay", "starved"])
def test_a_long_wait_for_a_rank_that_gets_on_is_no_stall(outcomes, name):
    assert "Traceback" not in _output(outcomes[name])


@pytest.mark.parametrize("name", ["host first", "host last", "destroyed"])
def test_a_script_ends_in_silence(outcomes, name):
    assert _output(outcomes[name]) == ""


def test_an_error_that_no_peer_caused_reaches_the_caller(outcomes):
    assert "Traceback" not in _output(outcomes["bad argument"])


def test_one_process_has_the_same_calls_and_no_thread():
    before = threading.active_count()
    watchdog = Topology().watchdog
    with watchdog.busy("saving"):
        assert not watchdog.termination_requested
    assert threading.active_count() == before
