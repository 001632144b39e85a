"""Run a function on real local ranks, forked from a server that has torch loaded."""

import contextlib
import multiprocessing
import os
import pickle
import random
import socket
import time
import traceback
from multiprocessing.connection import wait

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])


def free_port():
    """Below the ports that the kernel hands out, which another job's connections could take."""
    for port in random.SystemRandom().sample(range(10_000, 29_000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def job_environment(count):
    """What a launcher gives all the ranks of a job on this machine."""
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }


def _run_rank(function, args, environment, pipe):
    os.environ.update(environment)
    import torch

    torch.set_num_threads(1)
    try:
        outcome = (True, function(*args))
    except BaseException:
        outcome = (False, traceback.format_exc())
    # Plain pickle: multiprocessing's would share tensors through a process that is about to end.
    pipe.send_bytes(pickle.dumps(outcome))
    pipe.recv_bytes()  # Stay until all are done: a peer may still be reading from this rank.


def run_ranks(count, function, *args, timeout=120, environment=None):
    """Return what `function(*args)` gives on each rank. It must be importable by name."""
    shared = {**job_environment(count), "CUDA_VISIBLE_DEVICES": "", **(environment or {})}
    processes, pipes, results = [], {}, {}
    try:
        for rank in range(count):
            ours, theirs = CONTEXT.Pipe()
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(CONTEXT.Process(target=_run_rank, args=(function, args, own, theirs)))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + timeout
        while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[pipes[p] for p in waiting]} gave no answer in {timeout} s"
            for pipe in ready:
                try:
                    succeeded, value = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    raise AssertionError(f"rank {pipes[pipe]} died") from None
                assert succeeded, f"rank {pipes[pipe]} failed:\n{value}"
                results[pipes[pipe]] = value
        return [results[rank] for rank in range(count)]
    finally:
        for process in reversed(processes):  # Rank 0 serves the store, so it goes last.
            process.kill()
            process.join()
