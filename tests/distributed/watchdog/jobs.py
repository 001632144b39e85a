"""Runs a script on real ranks that may fail, and keeps what each printed and how it ended."""

import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from megazero.distributed.rendezvous import host_store
from tests.ranks import free_port

_LIMIT_SECONDS = 60
# Starting a process polls all others. If two threads read one's status at once, one gets 255.
_STATUS_LOCK = threading.Lock()


@dataclass(frozen=True)
class Outcome:
    statuses: list  # By rank. None for one that had to be killed.
    output: str  # All the ranks' standard error.

    @property
    def headline(self):
        (line,) = {line for line in self.output.splitlines() if "megazero: stalled" in line}
        return line


def await_heartbeat(watchdog, condition):
    """On a rank: wait until the store has a status of it that meets `condition`."""
    while not condition(watchdog._monitor._published):
        time.sleep(0.01)


def _run_rank(script, args, environment):
    os.environ.update(environment)
    with Path(environment["JOB_FOLDER"], f"{environment['RANK']}.err").open("w") as log:
        os.dup2(log.fileno(), 2)
    import torch

    torch.set_num_threads(1)
    script(int(environment["RANK"]), *args)


def run_job(count, script, *args, frozen=(), launcher_hosts=True):
    """`script(rank, *args)`. The `frozen` ranks are not expected to end by themselves."""
    own_store = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    store = host_store(count) if launcher_hosts else nullcontext(own_store)
    context = multiprocessing.get_context("forkserver")
    with store as shared, tempfile.TemporaryDirectory() as folder:
        shared = shared | {"JOB_FOLDER": folder, "CUDA_VISIBLE_DEVICES": ""}
        processes = [
            context.Process(target=_run_rank, args=(script, args, shared | {"RANK": str(rank)}))
            for rank in range(count)
        ]
        with _STATUS_LOCK:
            for process in processes:
                process.start()
        try:
            deadline = time.monotonic() + _LIMIT_SECONDS
            for rank, process in enumerate(processes):
                wait([process.sentinel], 0 if rank in frozen else deadline - time.monotonic())
            with _STATUS_LOCK:
                statuses = [process.exitcode for process in processes]
        finally:
            with _STATUS_LOCK:
                for process in processes:
                    process.kill()
                    process.join()
        output = "".join(log.read_text() for log in sorted(Path(folder).glob("*.err")))
        return Outcome(statuses, output)


def run_jobs(jobs):
    """Jobs by name, a few at a time: they spend their time waiting."""
    run_job(1, _nothing)  # One thread starts the fork server.
    with ThreadPoolExecutor(6) as pool:
        futures = {name: pool.submit(job) for name, job in jobs.items()}
    return {name: future.result() for name, future in futures.items()}


def _nothing(rank):
    pass
