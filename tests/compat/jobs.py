"""Runs scripts as `megazero launch` does, on ranks forked from a process that has the libraries.

Importing those takes longer than all that the scripts then do.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.ranks import CONTEXT, job_environment

SCRIPTS = Path(__file__).with_name("scripts")
_LIBRARIES = """transformers.trainer transformers.models.llama.modeling_llama peft datasets
    transformers.models.bart.modeling_bart transformers.models.auto.tokenization_auto
    trl.trainer.sft_trainer trl.trainer.dpo_trainer"""
_TIMEOUT = 200


@contextmanager
def script_runner(folder):
    """Gives `run(ranks, *argv)`, which returns the output. With 0 ranks, the process is plain."""
    ours, theirs = CONTEXT.Pipe()
    server = CONTEXT.Process(target=_serve, args=(theirs, folder))
    server.start()
    theirs.close()

    def run(ranks, script, *words):
        ours.send((ranks, [str(SCRIPTS / script), *map(str, words)]))
        statuses, output = ours.recv()
        assert set(statuses) == {0}, f"{statuses}:\n{output}"
        return output

    try:
        yield run
    finally:
        server.kill()
        server.join()


def _serve(pipe, folder):
    import torch

    import megazero

    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    torch.set_num_threads(1)
    megazero.replace_deepspeed()
    for name in _LIBRARIES.split():
        importlib.import_module(name)
    gc.freeze()
    while True:
        pipe.send(_run_job(*pipe.recv(), folder / "output.txt"))


def _run_job(ranks, argv, log):
    log.write_text("")
    shared = job_environment(ranks)
    environments = [shared | {"RANK": str(r), "LOCAL_RANK": str(r)} for r in range(ranks)] or [{}]
    forked = multiprocessing.get_context("fork")
    processes = [forked.Process(target=_run_rank, args=(argv, own, log)) for own in environments]
    for process in processes:
        process.start()
    deadline = time.monotonic() + _TIMEOUT
    while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
        alive = [process.sentinel for process in processes if process.is_alive()]
        if alive and not multiprocessing.connection.wait(alive, deadline - time.monotonic()):
            break
    for process in processes:
        process.kill()
        process.join()
    return [process.exitcode for process in processes], log.read_text()


def _run_rank(argv, environment, log):
    import torch.distributed as dist

    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    local_rank = [f"--local_rank={environment['LOCAL_RANK']}"] if environment else []
    sys.argv = [argv[0], *local_rank, *argv[1:]]
    sys.path.insert(0, str(SCRIPTS))
    runpy.run_path(argv[0], run_name="__main__")
    if dist.is_initialized():  # A forked process skips the exit handlers, where ranks take leave.
        dist.barrier()
