"""A card stops in a kernel, and its host runs on. The job must end, and name that rank."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch

import megazero
from megazero.distributed.watchdog import diagnosis
from megazero.distributed.watchdog.monitor import STALLED_STATUS
from tests.cuda import card
from tests.cuda.runs import run_function

TIMEOUT = timedelta(seconds=diagnosis.STARVATION_SECONDS)


def all_reduce(topology, x):
    topology.tensor.all_reduce(x)


def ring(topology, x):
    group = topology.tensor
    ahead, behind = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    group.start_exchange({ahead: x}, {behind: torch.empty_like(x)}).wait()


def relay(topology, x):
    """There and back. As in a pipeline, a send is not awaited before the next pass."""
    group = topology.pipeline
    if group.rank == 1:
        group.start_receive(x, 0).wait()
    sending = group.start_send(x @ x, 1 - group.rank)
    if group.rank == 0:
        group.start_receive(torch.empty_like(x), 1).wait()
    sending.wait()


def train(hung, communicate, layout):
    megazero.init_distributed(timeout=TIMEOUT)
    topology, x = megazero.Topology(**layout), torch.ones(8, 8, device="cuda")
    for step in range(1, 4):
        topology.watchdog.step = step
        if step == 3:
            is_hung = topology.world.rank == hung
            (card.hang_in_compute if is_hung else card.hang_in_next_collective)()
        for _ in range(3):
            communicate(topology, x @ x)
        x.tolist()


def hang_in_warm_up(hung):
    diagnosis.START_UP_SECONDS = 0
    megazero.init_distributed(timeout=TIMEOUT)
    (card.hang_in_compute if card.current_device() == hung else card.hang_in_next_collective)()
    megazero.Topology()


def be_slow(excuse):
    megazero.init_distributed(timeout=TIMEOUT)
    watchdog = megazero.Topology().watchdog
    if excuse:
        with watchdog.busy(excuse):
            card.hang_in_compute()
            time.sleep(TIMEOUT.seconds + 3)
    else:
        time.sleep(TIMEOUT.seconds + 3)


@pytest.fixture(scope="module")
def runs():
    """A few at a time: they spend their time waiting."""
    run = partial(run_function, check=False, timeout=100)
    jobs = {
        **{
            ("all_reduce", r): partial(run, train, r, all_reduce, {"tensor": 2}, ranks=2)
            for r in (0, 1)
        },
        **{("relay", r): partial(run, train, r, relay, {"pipeline": 2}, ranks=2) for r in (0, 1)},
        ("ring", 2): partial(run, train, 2, ring, {"tensor": 3}, ranks=3),
        ("alone", 0): partial(run, train, 0, all_reduce, {}),
        ("warm-up", 1): partial(run, hang_in_warm_up, 1, ranks=2),
        "network": partial(run, hang_in_warm_up, None, ranks=2),
        "idle": partial(run, be_slow, None),
        "busy": partial(run, be_slow, "running a long kernel"),
    }
    run(int)  # One thread starts the fork server.
    with ThreadPoolExecutor(5) as pool:
        return {name: pool.submit(job) for name, job in jobs.items()}


def headline(run):
    assert set(run.statuses) == {STALLED_STATUS}, run.stderr
    (line,) = [line for line in run.stderr.splitlines() if "megazero: stalled" in line]
    return line


@pytest.mark.parametrize(
    ("job", "hung", "effect"),
    [
        ("all_reduce", 0, "rank 1 waits for it in all_reduce (sum) of 64 float32, operation 7 "),
        ("all_reduce", 1, "rank 0 waits for it in all_reduce (sum) of 64 float32, operation 7 "),
        ("relay", 0, "rank 1 waits for it in send/receive of 64 float32 from rank 0 to rank 1"),
        ("relay", 1, "at step 3"),
        ("ring", 2, "ranks 0-1 wait for it in exchange of 64 float32"),
        ("alone", 0, "at step 3"),
        ("warm-up", 1, "rank 0 waits for it in the warm-up all_reduce (sum) of 1 float32"),
    ],
)
def test_the_rank_whose_gpu_hangs_is_named(runs, job, hung, effect):
    line = headline(runs[job, hung].result())
    assert line.startswith(f"megazero: stalled: rank {hung} ")
    assert "has a GPU that has been stuck" in line
    assert effect in line


def test_a_warm_up_that_all_have_reached_and_that_hangs_is_reported_as_such(runs):
    line = headline(runs["network"].result())
    assert "is in the warm-up all_reduce (sum) of 1 float32, operation 1 of the data group" in line
    assert "suspect the network" in line


def test_a_lone_gpu_that_is_idle_is_no_stall(runs):
    run = runs["idle"].result()
    assert (run.statuses, run.stderr) == ([0], "")


def test_a_long_kernel_that_was_declared_is_no_stall(runs):
    run = runs["busy"].result()
    assert run.statuses == [0]
    assert "stalled" not in run.stderr
