"""srun's and mpirun's variables become torchrun's, just where they describe several ranks."""

import os
import pty

import pytest

from megazero.config.command_line import launched_world_size
from megazero.errors import UsageError

PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
BATCH = (
    "SLURM_JOB_ID=41 SLURM_NTASKS=32 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 "
    "SLURM_JOB_NODELIST=gpu[01-16] SLURM_TASKS_PER_NODE=2(x16)"
)
STEP = (
    f"{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x3),1 "
    "SLURM_STEP_NODELIST=gpu[07,09-10],spare"
)
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2"
)
HYDRA = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"


@pytest.fixture
def adopted(monkeypatch):
    """Gives the variables of `PLACE` as one line. Later assignments win."""

    def adopt(assignments):
        monkeypatch.setattr(os, "environ", dict(word.split("=") for word in assignments.split()))
        size = launched_world_size()
        assert str(size) == os.environ.get("WORLD_SIZE", "None")
        return " ".join(os.environ[name] for name in PLACE if name in os.environ)

    return adopt


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (STEP, "0 7 0 2 gpu07"),
        (f"{STEP} SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=2", "5 7 1 2 gpu07"),
        (f"{STEP} SLURM_PROCID=6 SLURM_NODEID=3", "6 7 0 1 gpu07"),
        (f"{STEP} SLURM_STEP_NODELIST=rack[1-2]-n[003-008]", "0 7 0 2 rack1-n003"),
        (f"{STEP} SLURM_STEP_NODELIST=a-1,b[2-4]", "0 7 0 2 a-1"),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=7", "0 7 0 7 127.0.0.1"),
        (f"{STEP} MASTER_ADDR=mine WORLD_SIZE=7", "0 7 0 2 mine"),
        (f"{STEP} RANK=0 WORLD_SIZE=7", "0 7 0 2 gpu07"),
        (f"{STEP} RANK= MASTER_ADDR=", "0 7 0 2 gpu07"),
        (f"{STEP} PMI_RANK=0 PMI_SIZE=7", "0 7 0 2 gpu07"),
        (f"{STEP} SLURM_PTY_PORT=1 SLURM_TASK_PID={os.getpid()}", "0 7 0 2 gpu07"),
        ("SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_LOCALID=0 MASTER_ADDR=mine", "0 2 0 mine"),
        (f"{OPEN_MPI} MASTER_ADDR=mine", "3 4 1 2 mine"),
        (f"{STEP} {OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4", "3 4 1 4 127.0.0.1"),
        (f"{STEP} {HYDRA} MASTER_ADDR=mine", "3 4 1 2 mine"),
        ("PMI_RANK=1 PMI_SIZE=2 MASTER_ADDR=mine", "1 2 mine"),
    ],
)
def test_a_task_among_several_becomes_a_rank(adopted, variables, place):
    assert adopted(variables) == place


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", ""),
        (BATCH, ""),
        (f"{BATCH} MASTER_ADDR=mine", "mine"),
        (f"{BATCH} SLURM_STEP_ID=4294967290", ""),  # salloc's shell.
        (f"{STEP} SLURM_STEP_NUM_TASKS=1", ""),
        (f"{STEP} OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", ""),
        (f"{STEP} RANK=9 WORLD_SIZE=56 LOCAL_RANK=1", "9 56 1"),  # A torchrun in each task.
        (f"{STEP} SLURM_PROCID= PMI_RANK=3 PMI_SIZE=7", ""),  # A sweep, under --mpi=pmi2.
    ],
)
def test_any_other_process_is_left_as_it_is(adopted, variables, place):
    assert adopted(variables) == place
    assert "MASTER_PORT" not in os.environ


@pytest.mark.filterwarnings("ignore:.*forkpty")
def test_a_command_typed_into_the_shell_of_srun_pty_is_alone(adopted):
    child, terminal = pty.fork()
    if child == 0:
        try:
            os._exit(len(adopted(f"{STEP} SLURM_PTY_PORT=1 SLURM_TASK_PID=1")))
        finally:
            os._exit(99)
    assert os.waitpid(child, 0)[1] == 0
    os.close(terminal)


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        (OPEN_MPI, "mpirun -x MASTER_ADDR=HOST"),
        (HYDRA, "mpiexec -genv MASTER_ADDR HOST"),
        ("SLURM_NTASKS=2 SLURM_PROCID=1", "export MASTER_ADDR=HOST"),
        (f"{STEP} SLURM_NODEID=2", "export MASTER_ADDR=HOST"),
        (f"{STEP} WORLD_SIZE=1", "task 0 of 7, and WORLD_SIZE is 1; unset WORLD_SIZE"),
        (f"{STEP} SLURM_PROCID=x", "SLURM_PROCID must be a whole number, not 'x'"),
    ],
)
def test_a_task_that_cannot_find_its_place_is_refused(adopted, variables, remedy):
    with pytest.raises(UsageError, match=remedy):
        adopted(variables)


def test_the_tasks_of_a_step_share_a_port_that_other_steps_and_jobs_do_not(adopted):
    def port(variables):
        adopted(f"{STEP} {variables}")
        return os.environ["MASTER_PORT"]

    assert port("") == port("SLURM_PROCID=6 SLURM_NODEID=3")
    assert len({port(""), port("SLURM_STEP_ID=1"), port("SLURM_JOB_ID=42")}) == 3
    assert port("MASTER_PORT=1234") == "1234"
