"""Starts a job's ranks on this machine, and sees to it that they end together."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from megazero.config.environment import raise_open_files_limit
from megazero.distributed.devices import check_devices
from megazero.distributed.rendezvous import host_store
from megazero.distributed.watchdog.monitor import STALLED_STATUS
from megazero.distributed.watchdog.watchdog import Watchdog
from megazero.errors import RunError, UsageError

_GRACE_SECONDS = 5  # For the others to say what they know, once a rank has failed.
_STALLED_GRACE_SECONDS = 1  # All that can answer have heard the verdict; the rest are frozen.


def launch(
    ranks: int, function: Callable[..., None], *args: Any, backend: str | None = None
) -> int:
    """Run `function(*args)` on `ranks` new processes, as torchrun would. Returns an exit status."""
    check_devices(ranks, backend)
    raise_open_files_limit(ranks)  # This process serves the store. Rank 0 names a shortfall.
    # Forked from one server that has done the imports, eight ranks start as fast as one.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([function.__module__])
    with host_store(ranks) as environment:
        processes, pipes = [], []
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            own = {**os.environ, **environment, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(context.Process(target=_run_rank, args=(function, args, own, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        previous = signal.signal(signal.SIGTERM, lambda *_: _terminate(processes))
        try:
            return _supervise(processes, pipes)
        finally:
            signal.signal(signal.SIGTERM, previous)
            for process in processes:
                process.kill()
                process.join()


def _terminate(processes: Sequence[BaseProcess]) -> None:
    for process in processes:
        process.terminate()


def _supervise(processes: Sequence[BaseProcess], pipes: Sequence[Connection]) -> int:
    """Wait for the ranks, and report why the first one failed: the rest fail because of it."""
    running = dict(zip(pipes, processes, strict=True))
    failures: list[tuple[float, int, str]] = []  # When, the exit status, and what to say.
    deadline, stalled = None, False
    while running:
        ended = wait(list(running), deadline and max(0, deadline - time.monotonic()))
        if not ended:
            break
        for pipe in ended:
            assert isinstance(pipe, Connection)
            process = running.pop(pipe)
            try:
                failures.append(pipe.recv())
            except EOFError:
                process.join()
                if process.exitcode == STALLED_STATUS and not stalled:
                    deadline, stalled = time.monotonic() + _STALLED_GRACE_SECONDS, True
                elif (code := process.exitcode) and code != STALLED_STATUS:
                    failures.append((0, 1, _describe_death(processes.index(process), code)))
        if failures and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
    if not failures:
        return RunError.exit_status if stalled else 0  # The watchdog has said why.
    _, status, message = min(failures)
    print(message, file=sys.stderr, flush=True)
    return status


def _describe_death(rank: int, code: int) -> str:
    how = (
        f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    )
    return f"megazero: rank {rank} {how}"


def _run_rank(
    function: Callable[..., None],
    args: tuple[Any, ...],
    environment: Mapping[str, str],
    failure: Connection,
) -> None:
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher, which ends us.
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(environment["WORLD_SIZE"])))
    try:
        function(*args)
    except (UsageError, RunError) as error:
        status, message = error.exit_status, f"megazero: {error}"
    except Exception:
        status, message = (
            1,
            f"megazero: rank {environment['RANK']} failed:\n{traceback.format_exc()}",
        )
    else:
        return
    sys.stdout.flush()
    failure.send((time.time(), status, message))
    if watchdog := Watchdog.running():
        watchdog.leave(excused=True)
    os._exit(status)  # An orderly exit would wait for collectives that will never end.


def _die_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)
