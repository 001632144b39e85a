"""Ends a rank or a worker whose launcher has been killed. Loads without torch.

Such a rank would hold its GPU and go on saving, beside the job that replaces it.
"""

import functools
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from megazero.config.launchers import current_task
from megazero.distributed.watchdog.processes import parent_of, process_state
from megazero.distributed.watchdog.report import log
from megazero.errors import RunError

# A launcher sets some of these for the processes that it starts, and a wrapper only inherits them.
_LAUNCHER_VARIABLES = (
    b"TORCHELASTIC_RUN_ID",
    b"OMPI_COMM_WORLD_RANK",
    b"PMI_RANK",
    b"SLURM_STEP_ID",
    b"SLURM_PROCID",
)
_POLL_SECONDS = 0.1


@functools.cache
def end_with_launcher() -> None:
    """Follow torchrun, srun or mpirun. Any other parent may go, as a shell does after nohup."""
    task = current_task()
    if "TORCHELASTIC_RUN_ID" not in os.environ and (task is None or task.size == 1):
        return
    launcher = os.getppid()
    while _is_wrapper(launcher):
        launcher = parent_of(launcher)
    if process_state(launcher) not in (None, "gone"):  # A container or /proc may hide it.
        threading.Thread(
            target=_follow, args=(launcher,), name="megazero-launcher", daemon=True
        ).start()


def end_with_parent(end: Callable[[], NoReturn]) -> None:
    """In a child of multiprocessing: call `end` on a thread of its own once the parent has died."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow() -> None:
        parent.join()
        end()

    threading.Thread(target=follow, name="megazero-parent", daemon=True).start()


def end_orphan() -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        log("the launcher has been killed, so its ranks end without saving")
    os._exit(RunError.exit_status)


def _is_wrapper(pid: int) -> bool:
    try:
        entries = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return False
    theirs = dict(entry.partition(b"=")[::2] for entry in entries)
    return all(theirs.get(name) == os.environb.get(name) for name in _LAUNCHER_VARIABLES)


def _follow(launcher: int) -> None:
    while process_state(launcher) != "gone":
        time.sleep(_POLL_SECONDS)
    end_orphan()
