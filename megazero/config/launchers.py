"""The variables of Slurm's srun and of mpirun, translated into torchrun's.

All other code reads only RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE and MASTER_*.
"""

import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from megazero.errors import UsageError

_LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 29000)  # Below torchrun's, and below those that Linux gives to clients.
_TORCHRUN_PORT = 29500
_SPECIAL_STEPS = 0xFFFFFFF0  # From here on Slurm numbers its batch and interactive steps.


@dataclass(frozen=True)
class Task:
    """This process, as one of those that a launcher has started."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    first_host: str | None  # Rank 0's, where the launcher tells.
    port: int  # The same for all its tasks, and unlike that of other jobs where it can be.
    export: str  # How this launcher's user gives the tasks a MASTER_ADDR.


def current_task() -> Task | None:
    # mpirun goes first: under Slurm its daemons are a step, whose variables the ranks inherit.
    finders: tuple[Callable[[], Task | None], ...] = (_open_mpi, _hydra, _slurm, _other_pmi)
    return next((task for find in finders if (task := find())), None)


def adopt_task() -> None:
    """If srun or mpirun started several tasks, make this one a rank, as torchrun would have."""
    task = current_task()
    if task is None or task.size == 1:
        return
    place = {"RANK": task.rank, "WORLD_SIZE": task.size}
    others = [name for name, value in place.items() if _number(name) not in (None, value)]
    if others and place.keys() <= os.environ.keys():
        return  # The task has started ranks of its own, as one torchrun on each node does.
    if others:
        raise UsageError(
            f"{task.launcher} started this process as task {task.rank} of {task.size}, and "
            f"{others[0]} is {os.environ[others[0]]}; unset {others[0]}"
        )
    host = os.environ.get("MASTER_ADDR") or (
        _LOOPBACK if task.local_size == task.size else task.first_host
    )
    if host is None:
        raise UsageError(
            f"{task.launcher} started {task.size} tasks, and does not say where the first one is; "
            f"give them its host's name, with {task.export}"
        )
    os.environ["MASTER_ADDR"] = host
    os.environ["MASTER_PORT"] = os.environ.get("MASTER_PORT") or str(task.port)
    local = {"LOCAL_RANK": task.local_rank, "LOCAL_WORLD_SIZE": task.local_size}
    for name, value in (place | local).items():
        if value is not None and not os.environ.get(name):
            os.environ[name] = str(value)
    if task.local_size and (cores := os.cpu_count()):
        # Or each task that is not bound to some cores starts a thread for all of the machine's.
        bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(bound, cores // task.local_size))))


def output_is_relayed() -> bool:
    """Open MPI and `srun --unbuffered` give a rank a terminal even when they write to a file."""
    task = current_task()
    return task is not None and (task.size > 1 or task.launcher != "srun")


def _number(name: str) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"the variable {name} must be a whole number, not {text!r}") from None


def _mpi(launcher: str, names: str, port: int, export: str) -> Task | None:
    """`names` are the variables of the rank, the size, the local rank and the local size."""
    rank, size, local_rank, local_size = map(_number, names.split())
    if rank is None or size is None:
        return None
    return Task(launcher, rank, size, local_rank, local_size, None, port, export)


def _open_mpi() -> Task | None:
    job = os.environ.get("PMIX_NAMESPACE")
    return _mpi(
        "mpirun",
        "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE "
        "OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
        _PORTS[zlib.crc32(job.encode()) % len(_PORTS)] if job else _TORCHRUN_PORT,
        "`mpirun -x MASTER_ADDR=HOST`",
    )


def _hydra() -> Task | None:
    """MPICH and Intel MPI. `srun --mpi=pmi2` sets PMI_RANK too, but not Hydra's local rank."""
    if "MPI_LOCALRANKID" not in os.environ:
        return None
    names = "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS"
    return _mpi("mpiexec", names, _TORCHRUN_PORT, "`mpiexec -genv MASTER_ADDR HOST`")


def _other_pmi() -> Task | None:
    if "SLURM_STEP_ID" in os.environ:  # They are srun's, and the user has unset SLURM_PROCID.
        return None
    names = "PMI_RANK PMI_SIZE PMI_LOCAL_RANK PMI_LOCAL_SIZE"
    return _mpi("mpiexec", names, _TORCHRUN_PORT, "`export MASTER_ADDR=HOST`")


def _slurm() -> Task | None:
    rank = _number("SLURM_PROCID")
    size = _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")
    if rank is None or size is None:
        return None
    step, node = _number("SLURM_STEP_ID"), _number("SLURM_NODEID")
    if rank == 0 and (not _started_by_srun(step) or _typed_into_a_shell()):
        return Task("srun", 0, 1, 0, 1, None, _TORCHRUN_PORT, "")
    counts = _expand_counts(os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    first_host = _first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
    if rank == 0 and node:  # --distribution=arbitrary may put rank 0 on another node.
        first_host = None
    job = (_number("SLURM_JOB_ID") or 0) + 1009 * (step or 0)
    return Task(
        "srun",
        rank,
        size,
        _number("SLURM_LOCALID"),
        counts[node] if node is not None and node < len(counts) else None,
        first_host,
        _PORTS[job % len(_PORTS)],
        "`export MASTER_ADDR=HOST` ahead of srun",
    )


def _started_by_srun(step: int | None) -> bool:
    """A batch script and salloc's shell are also told that they are task 0 of SLURM_NTASKS."""
    if step is not None:
        return 0 <= step < _SPECIAL_STEPS
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return True
    # A container may be handed just the variables that a rank needs.
    return "SLURM_JOB_ID" not in os.environ and "MASTER_ADDR" in os.environ


def _typed_into_a_shell() -> bool:
    """Under `srun --pty bash` only task 0 has a terminal, and no other will run this command."""
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_TASK_PID") == os.getpid():
        return False
    try:  # An srun from that shell inherits the variable, but not the terminal.
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _expand_counts(counts: str) -> list[int]:
    """Slurm's "2(x3),1" is [2, 2, 2, 1]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def _first_host(hosts: str) -> str | None:
    """Of Slurm's "rack[1-2]-gpu[07,09],other" it is "rack1-gpu07"."""
    return re.sub(r"\[([^-,\]]+)[^\]]*\]", r"\1", hosts).partition(",")[0] or None
