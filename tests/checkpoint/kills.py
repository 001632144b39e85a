"""Kills a run that saves at every step, again and again: `python -m tests.checkpoint.kills 100`."""

import multiprocessing
import os
import random
import re
import shlex
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from megazero.distributed.rendezvous import host_store
from megazero.training.job import prepare_job
from megazero.training.loop import train
from tests.checkpoint import runs

RANKS = 2
FLAGS = (
    f"{runs.GPT2} --num-layers 1 --global-batch-size 2 --dp {RANKS} --zero-stage 1 "
    "--train-iters 100000 --save-interval 1 --async-save --keep-checkpoints 1"
)


def _rank(flags, environment, log):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    train(prepare_job(shlex.split(flags), RANKS))


def _run_and_kill(folder, chance):
    """Kill one rank or both, at a random moment after the run has started. Gives its output."""
    log, context = folder.with_suffix(".log"), multiprocessing.get_context("forkserver")
    log.write_text("")
    with host_store(RANKS) as shared:
        shared |= {"CUDA_VISIBLE_DEVICES": ""}
        ranks = [
            context.Process(
                target=_rank,
                args=(f"{FLAGS} {runs.keeping(folder)}", shared | {"RANK": str(rank)}, log),
            )
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        try:
            deadline = time.monotonic() + 60
            while not re.search("resumed at|from scratch", log.read_text()):
                assert all(rank.is_alive() for rank in ranks), log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 1))
            chance.choice(ranks).kill()
            time.sleep(chance.choice((0, 0.05)))
        finally:
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                rank.join()
    return log.read_text()


def kill_repeatedly(root, kills, seed=0):
    """Each start must find the last save that was announced, and the end be an unbroken run's."""
    folder, chance, completed, seen = root / "killed", random.Random(seed), 0, Counter()
    for _ in range(kills):
        output = _run_and_kill(folder, chance)
        resumed = max(map(int, re.findall(r"resumed at iteration (\d+)", output)), default=0)
        assert resumed >= completed and "falling back" not in output, output
        completed = max([resumed, *map(int, re.findall(r"saved iteration (\d+)", output))])
        seen["kills with a save under way"] += any(folder.glob(".iter*"))
    end = f"{FLAGS} --exit-interval {completed + 3}"
    runs.train(f"{end} {runs.keeping(folder)}")
    runs.train(f"{end} --save-interval 100000 {runs.keeping(root / 'unbroken')}")
    runs.assert_same_state(runs.latest(folder), runs.latest(root / "unbroken"))
    assert runs.metrics(folder) == runs.metrics(root / "unbroken")
    assert len(list(folder.iterdir())) == 2, "one checkpoint and the pointer"
    return {"kills": kills, "iterations": completed + 3, **seen}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(kill_repeatedly(Path(scratch), int(sys.argv[1])))
