"""A rehearsal of `make gpu-check`: its jobs run to their ends, although no value can be judged."""

from dataclasses import replace

import pytest

from benchmarks.gpu_check import run_part
from benchmarks.gpu_plan import plan
from tests.cuda.runs import run_function, run_python

SECONDS = 250
# Other tests launch the other backends' kernels, which here would only add minutes of compiling.
QUICK = "--kernel-backend torch"
SMALL = "--num-layers 8 --hidden-size 128 --seq-length 512 --train-iters 2 --log-interval 1"


def rehearse(gpus, command, more):
    """Each part that runs this command, and the output that the table would show."""
    parts = [part for part in plan(gpus) if command in part.command]
    for part in (replace(part, command=f"{part.command} {more}") for part in parts):
        run = run_function(run_part, part, SECONDS, environment={"STAND_IN_GPUS": gpus})
        ((verdict, shown),) = run.values
        assert verdict == "pass", shown
        assert run.cards == list(range(gpus))
        yield shown


@pytest.mark.parametrize(("gpus", "count"), [(1, 1), (2, 3), (8, 1)])
def test_verify_runs_on_all_gpus(gpus, count):
    shown = list(rehearse(gpus, "megazero verify", QUICK))
    assert shown == ["This layout computes what one process does."] * count


def test_a_tensor_and_a_pipeline_step_are_timed():
    shown = list(rehearse(2, "megazero pretrain", f"{QUICK} {SMALL}"))
    assert ["elapsed time per iteration" in line and "TFLOP" in line for line in shown] == [
        True
    ] * 2


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_the_engine_a_checkpoint_and_a_stall_run_on_all_gpus(gpus):
    assert list(rehearse(gpus, "-m gpu", "-k test_on_all_gpus")) == ["3 passed"]


@pytest.mark.parametrize(
    ("machine", "cause"),
    [({"STAND_IN_OLD_DRIVER": 1}, "too old"), ({"STAND_IN_GPUS": 0}, "none is visible")],
)
def test_it_refuses_a_machine_on_which_cuda_does_not_start(machine, cause):
    run = run_python("-m", "benchmarks.gpu_check", environment=machine, check=False)
    assert run.statuses == [2]
    assert "gpu-check needs a GPU" in run.stderr and cause in run.stderr
