"""Real processes, with the variables that srun and mpirun set, make one job."""

import io
import os
from contextlib import redirect_stdout

import pytest

import megazero
from megazero import cli
from megazero.diagnostics import doctor
from tests.metrics.runs import lines_with, metrics, run
from tests.ranks import run_ranks


def as_task(launcher):
    """Swap this rank's variables for the launcher's. Only the port is the user's."""
    rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    ranks, sizes = {
        "srun": ("SLURM_PROCID SLURM_LOCALID", "SLURM_STEP_NUM_TASKS SLURM_STEP_TASKS_PER_NODE"),
        "mpirun": (
            "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_LOCAL_RANK",
            "OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE",
        ),
        "mpiexec": ("PMI_RANK MPI_LOCALRANKID", "PMI_SIZE MPI_LOCALNRANKS"),
    }[launcher]
    os.environ |= dict.fromkeys(ranks.split(), rank) | dict.fromkeys(sizes.split(), size)
    if launcher == "srun":
        os.environ |= {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NODEID": "0"}


class Relay(io.StringIO):
    """A launcher's terminal, whose other end may be a file."""

    def isatty(self):
        return True


def command_as_task(launcher, folder, words):
    as_task(launcher)
    os.chdir(folder)
    os.environ |= {"TERM": "xterm", "CUDA_DEVICE_MAX_CONNECTIONS": "1", "NCCL_ALGO": "Tree"}
    doctor._kernels = lambda *_: []
    doctor._SLOW = float("inf")
    with redirect_stdout(Relay()) as output:
        return cli.main(words.split()), output.getvalue()


def test_two_tasks_of_srun_train_as_two_ranks_of_torchrun_do(tmp_path):
    run(tmp_path, "--save torchrun", ranks=2)
    wanted = [line["loss"] for line in metrics(tmp_path)]
    (tmp_path / "metrics.jsonl").unlink()
    words = "pretrain --config torchrun/iter_0000004/settings.json --save srun"
    statuses, outputs = zip(*run_ranks(2, command_as_task, "srun", tmp_path, words), strict=True)
    assert statuses == (0, 0)
    (layout,) = lines_with("layout:", "".join(outputs))
    assert "2 x CPU" in layout
    assert len(lines_with("] iteration", outputs[1])) == 4  # Log lines, and no live display.
    assert [line["loss"] for line in metrics(tmp_path)] == wanted


@pytest.mark.parametrize(
    ("launcher", "words", "lines"),
    [
        ("mpirun", "verify --num-layers 1 --hidden-size 8 --num-attention-heads 1", ["x data 2"]),
        ("mpiexec", "doctor", ["data groups", "NCCL_ALGO=Tree", "open files"]),
    ],
)
def test_other_commands_use_the_launchers_ranks(launcher, words, lines, tmp_path):
    (first, report), second = run_ranks(2, command_as_task, launcher, tmp_path, words)
    assert (first, second) == (0, (0, ""))
    for line in (*lines, "CUDA_DEVICE_MAX_CONNECTIONS=1 is ignored"):
        assert line in report


def script_as_task():
    as_task("srun")
    return megazero.Topology().world.all_gather_object(os.environ["SLURM_PROCID"])


def test_a_script_joins_the_other_tasks():
    assert run_ranks(2, script_as_task) == [["0", "1"]] * 2
