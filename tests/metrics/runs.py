"""Whole runs on forked ranks, and readers of what they leave behind."""

import json
import os
import sys

from megazero.training.job import prepare_job
from megazero.training.loop import train
from tests.data.helpers import EOD, write_dataset
from tests.ranks import run_ranks

# Not --mock-data: cutting its 200 million tokens into short samples takes each rank seconds.
COUNTING = "--data-path counting --tokenizer-type NullTokenizer --vocab-size 101"
TINY = (
    "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 2 "
    "--global-batch-size 4 --train-iters 4 --lr 0.01 --eval-iters 0 --log-interval 1 "
    f"--metrics-file metrics.jsonl {COUNTING}"
)


def write_counting(folder):
    """Documents that count up, which a model soon learns."""
    write_dataset(folder / "counting", [[*range(20 + n % 13), EOD] for n in range(1000)])


def print_to(descriptor):
    os.dup2(descriptor, 1)
    sys.stdout = os.fdopen(1, "w", closefd=False)


def train_in(folder, argv, prepare=None):
    """On a rank. Output goes to output.txt, unless `prepare` sends it elsewhere."""
    os.chdir(folder)
    print_to(os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    if prepare:
        prepare()
    train(prepare_job(argv, int(os.environ["WORLD_SIZE"])))
    sys.stdout.flush()


def run(folder, flags="", ranks=1, *, prepare=None, environment=None):
    """Returns what the ranks printed."""
    argv = f"{TINY} {flags}".split() if isinstance(flags, str) else flags
    write_counting(folder)
    (folder / "output.txt").write_text("")
    run_ranks(ranks, train_in, folder, argv, prepare, environment=environment)
    return (folder / "output.txt").read_text()


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def lines_with(text, output):
    return [line for line in output.splitlines() if text in line]


def tensorboard_scalars(folder):
    """{tag: {step: value}}, by TensorBoard's own reader. Of a repeated step the last counts."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in tags}
