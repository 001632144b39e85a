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


def rehearse(command, more, count=None):
    """The first parts that run this command on two GPUs, and what the table would show of them.

    Eight would take four minutes more. tests/test_gpu_check.py has the plans for other numbers.
    """
    parts = [part for part in plan(2) if command in part.command][:count]
    for part in (replace(part, command=f"{part.command} {more}") for part in parts):
        run = run_function(run_part, part, SECONDS, environment={"STAND_IN_GPUS": 2})
        ((verdict, shown),) = run.values
        assert verdict == "pass", shown
        assert run.cards == [0, 1]
        yield shown


def test_verify_runs_on_all_gpus():
    shown = list(rehearse("megazero verify", QUICK, count=1))
    assert shown == ["This layout computes what one process does."]


def test_a_tensor_and_a_pipeline_step_are_timed():
    shown = list(rehearse("megazero pretrain", f"{QUICK} {SMALL}"))
    assert ["elapsed time per iteration" in line and "TFLOP" in line for line in shown] == [
        True
    ] * 2


def test_the_engine_a_checkpoint_and_a_stall_run_on_all_gpus():
    assert list(rehearse("-m gpu", "-k test_on_all_gpus")) == ["3 passed"]


@pytest.mark.parametrize(
    ("machine", "cause"),
    [({"STAND_IN_OLD_DRIVER": 1}, "too old"), ({"STAND_IN_GPUS": 0}, "none is visible")],
)
def test_it_refuses_a_machine_on_which_cuda_does_not_start(machine, cause):
    run = run_python("-m", "benchmarks.gpu_check", environment=machine, check=False)
    assert run.statuses == [2]
    assert "gpu-check needs a GPU" in run.stderr and cause in run.stderr
