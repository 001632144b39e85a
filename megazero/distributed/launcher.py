"""Starts a job's ranks on this machine, and ends them together."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from typing import Any

import torch

from megazero.config.environment import raise_open_files_limit
from megazero.distributed.devices import check_devices
from megazero.distributed.orphans import end_orphan, end_with_parent
from megazero.distributed.rendezvous import host_store, leave_hooks
from megazero.distributed.signals import STOP_SIGNALS, Listener, discard_lost_output, listen
from megazero.distributed.supervisor import Failure, Left, Supervisor
from megazero.distributed.watchdog.watchdog import Watchdog
from megazero.errors import RunError, UsageError


def launch(
    ranks: int,
    function: Callable[..., None],
    *args: Any,
    backend: str | None = None,
    upload_seconds: float = 0,
) -> int:
    """Run `function(*args)` on `ranks` new processes, as torchrun would. Returns an exit status.

    Once the job has ended, the last rank may take `upload_seconds` beyond the timeout to exit.
    """
    check_devices(ranks, backend)
    raise_open_files_limit(ranks)  # This process serves the store. Rank 0 names a shortfall.
    # Forked from one server that has done the imports, eight ranks start as fast as one.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([function.__module__])
    with host_store(ranks) as environment, Supervisor(listen(), upload_seconds) as supervisor:
        _start_fork_server()
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            own = {**os.environ, **environment, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = context.Process(target=_run_rank, args=(function, args, own, theirs))
            process.start()
            theirs.close()
            supervisor.add(process, ours)
        return supervisor.wait()


def _start_fork_server() -> None:
    """It reports the ranks' exit statuses, so it must outlive a signal to the process group.

    A child inherits the signals that are blocked. Starting the tracker unblocks some again.
    """
    for start in (resource_tracker.ensure_running, forkserver.ensure_running):
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _run_rank(
    function: Callable[..., None],
    args: tuple[Any, ...],
    environment: Mapping[str, str],
    launcher: Connection,
) -> None:
    os.environ.update(environment)
    # Until `function` catches it, a signal kills the rank quietly, and the launcher says so.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    Listener.counts_interrupts = False
    leave_hooks.append(lambda timeout: launcher.send(Left(timeout)))
    end_with_parent(end_orphan)
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(environment["WORLD_SIZE"])))
    try:
        function(*args)
    except (UsageError, RunError) as error:
        status, message = error.exit_status, str(error)
    except Exception:
        status, message = 1, f"rank {environment['RANK']} failed:\n{traceback.format_exc()}"
    else:
        discard_lost_output()
        return
    with suppress(OSError):
        sys.stdout.flush()
    launcher.send(Failure(time.time(), status, message))
    if watchdog := Watchdog.running():
        watchdog.leave(excused=True)
    os._exit(status)  # An orderly exit would wait for collectives that will never end.
