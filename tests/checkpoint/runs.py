"""Small training runs through the real loop, and what they leave on the disk."""

import contextlib
import io
import json
import shlex
from pathlib import Path

import torch

from megazero.checkpoint.reader import Checkpoint
from megazero.errors import RunError, UsageError
from megazero.training import loop
from megazero.training.job import prepare_job
from tests.ranks import run_ranks

# Shorter samples would make a larger index of the mock data, which every rank builds.
GPT2 = (
    "--num-layers 3 --hidden-size 16 --num-attention-heads 4 --seq-length 64 --mock-data "
    "--vocab-size 101 --make-vocab-size-divisible-by 8 --micro-batch-size 1 --global-batch-size 6 "
    "--train-iters 6 --lr 1e-2 --lr-warmup-iters 3 --lr-decay-style cosine --eval-iters 0 "
    "--distributed-timeout-minutes 1"
)
LLAMA = (
    f"{GPT2} --swiglu --ffn-hidden-size 20 --num-key-value-heads 2 --normalization RMSNorm "
    "--position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights"
)


def train_here(flags):
    """What this rank prints, and then the error that it ends with, if it does."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            loop.train(prepare_job(shlex.split(flags)))
        except (UsageError, RunError) as error:
            print(f"exit {error.exit_status}: {error}")
    return output.getvalue()


def train(flags, *, fails=False):
    """Run on as many ranks as the flags need. Gives the last rank's output."""
    ranks = prepare_job(shlex.split(flags)).config.layout.world_size
    outputs = run_ranks(ranks, train_here, flags)
    assert all(("exit " in output) == fails for output in outputs), outputs
    return outputs[-1]


def keeping(folder):
    return f"--save {folder} --load {folder} --metrics-file {folder}.jsonl"


def metrics(folder):
    """Without the figures that depend on the machine."""
    lines = map(json.loads, Path(f"{folder}.jsonl").read_text().splitlines())
    timed = ("step_seconds", "tokens_per_second", "peak_memory_bytes")
    return [{key: value for key, value in line.items() if key not in timed} for line in lines]


def latest(folder):
    iteration = int((folder / "latest_checkpointed_iteration.txt").read_text())
    return Checkpoint(folder / f"iter_{iteration:07d}")


def contents(checkpoint):
    """Every weight, moment and step count."""
    found = {}
    for name, stored in checkpoint.tensors.items():
        found[name, "steps"] = torch.tensor(stored.steps)
        found |= {(name, state): checkpoint.read(name, state) for state in (None, *stored.state)}
    return found


def assert_same_state(ours, theirs):
    torch.testing.assert_close(contents(ours), contents(theirs), rtol=0, atol=0)
    assert ours.metadata["loss_scale"] == theirs.metadata["loss_scale"]
    anonymous = [each.metadata["progress"] | {"run_id": None} for each in (ours, theirs)]
    assert anonymous[0] == anonymous[1]
