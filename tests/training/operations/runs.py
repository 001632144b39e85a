"""Starts of one run in a folder, on real ranks, with a record of every sample that they train on.

No token occurs twice in the datasets, so a sample shows where it came from.
"""

import contextlib
import functools
import hashlib
import json
import os
import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megazero import cli
from megazero.checkpoint import series, storage
from megazero.checkpoint.reader import Checkpoint
from megazero.config.data import Blend, DataConfig
from megazero.training.trainer import Trainer
from tests.data.helpers import write_dataset
from tests.ranks import run_ranks

SPAN = 256  # Of each dataset's token ids.
DATASETS = {"a": 250, "b": 131, "c": 200, "d": 90}  # Their tokens.
SEQ = 4
MODEL = (
    "--num-layers 2 --hidden-size 4 --num-attention-heads 2 --max-position-embeddings 8 "
    f"--seq-length {SEQ} --tokenizer-type NullTokenizer --vocab-size {SPAN * len(DATASETS)} "
    "--micro-batch-size 1 --lr 1e-2 --eval-iters 0 --log-interval 1 "
    "--distributed-timeout-minutes 1"
)
KEPT = "--save run --load run --metrics-file metrics.jsonl"
RUN = f"{MODEL} --train-data-path 3 a 1 b --global-batch-size 4 --train-iters 10 {KEPT}"


def write_datasets(folder):
    for number, (name, count) in enumerate(DATASETS.items()):
        tokens = np.arange(count) + number * SPAN
        ends = np.cumsum([3 + (5 * n + number) % 9 for n in range(count)])
        write_dataset(folder / name, np.split(tokens, ends[ends < count]), SPAN * len(DATASETS))


def dataset_of(sample):
    return list(DATASETS)[sample[0] // SPAN]


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None: it was killed.
    output: str
    steps: dict  # By iteration: its samples in order, each a tuple of tokens. None if skipped.
    events: list  # All that was recorded.

    def read(self, name=None):
        samples = [sample for step in self.steps.values() for sample in step or ()]
        return [sample for sample in samples if name in (None, dataset_of(sample))]


def record(**event):
    with Path(os.environ["EVENTS"]).open("a") as file:
        file.write(json.dumps(event) + "\n")


def _install_recording():
    step, skip_iteration, publish = Trainer.step, Trainer.skip_iteration, storage.publish

    def recorded_step(trainer, batches, *more):
        topology, iteration = trainer.topology, trainer.progress.iteration + 1
        if topology.tensor.rank == topology.pipeline.rank == 0:
            for number, batch in enumerate(batches):
                assert batch.loss_mask.all(), "a step trains on padding"
                rows = np.c_[batch.tokens.numpy(), batch.labels.numpy()[:, -1]].tolist()
                record(iteration=iteration, place=[number, topology.data.rank], rows=rows)
        return step(trainer, batches, *more)

    def recorded_pass(trainer, *more):
        record(iteration=trainer.progress.iteration + 1)
        return skip_iteration(trainer, *more)

    def recorded_publish(staged, folder, *more):
        record(publishing=int(folder.name.removeprefix("iter_")))
        publish(staged, folder, *more)

    Trainer.step, Trainer.skip_iteration = recorded_step, recorded_pass
    storage.publish = recorded_publish


def _command(folder, words, hook):
    os.chdir(folder)
    _install_recording()
    if hook:
        hook[0](*hook[1:])
    with (
        Path(os.environ["EVENTS"]).with_suffix(".txt").open("a", buffering=1) as output,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        return cli.main(words)


def start(folder, flags, *, ranks=1, hook=None, status=0, command="pretrain", environment=None):
    """`hook` is a function and its arguments, which each rank calls first. `status` ... is any."""
    events = folder.with_name(f"{folder.name}.events")
    for path in (events, events.with_suffix(".txt")):
        path.write_text("")
    words, variables = (
        [command, *shlex.split(flags)],
        {"EVENTS": str(events), **(environment or {})},
    )
    try:
        (ended,) = set(run_ranks(ranks, _command, folder, words, hook, environment=variables))
    except AssertionError as failure:
        if not str(failure).endswith(" died"):
            raise
        ended = None
    output = events.with_suffix(".txt").read_text()
    assert status in (..., ended), f"{flags}\n{output}"
    recorded = [json.loads(line) for line in events.read_text().splitlines()]
    places = defaultdict(list)
    for event in recorded:
        if "iteration" in event:
            places[event["iteration"]] += (
                [(event["place"], event["rows"])] if "rows" in event else []
            )
    steps = {
        iteration: [tuple(row) for _, rows in sorted(own) for row in rows] or None
        for iteration, own in sorted(places.items())
    }
    return Outcome(ended, output, steps, recorded)


def around_step(iteration, rank, before=None, after=None):
    """A hook. `rank` None is every rank."""
    step = Trainer.step

    def hooked(trainer, *arguments):
        now = trainer.progress.iteration + 1 == iteration
        now &= rank in (None, trainer.topology.world.rank)
        if now and before:
            before(trainer)
        report = step(trainer, *arguments)
        if now and after:
            after(trainer)
        return report

    Trainer.step = hooked


def send(number, _):
    os.kill(os.getpid(), number)


def signalled(iteration, number, rank=0):
    return around_step, iteration, rank, functools.partial(send, number)


def _poison(trainer):
    record(poisoned=trainer.progress.iteration)
    trainer.engine.state.synchronize()
    trainer.engine.state.fill(lambda part: part.view.fill_(np.nan))


def poisoned(iteration):
    """That iteration's update leaves weights that give no finite loss."""
    return around_step, iteration, None, None, _poison


def metrics(folder, name="metrics.jsonl"):
    """Without the figures that depend on the machine."""
    timed = ("step_seconds", "tokens_per_second", "peak_memory_bytes")
    lines = map(json.loads, (folder / name).read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in timed} for line in lines]


def column(folder, key, name="metrics.jsonl"):
    return [line[key] for line in metrics(folder, name)]


def held(root):
    return sorted(series.iterations_in(root))


def newest(root):
    return Checkpoint(Path(series.candidates(root)[0][0]))


def run_id(root):
    return newest(root).metadata["progress"]["run_id"]


def snapshot(folder):
    """Every file's checksum, and every folder."""
    return {
        str(path.relative_to(folder)): path.is_file() and hashlib.md5(path.read_bytes()).digest()
        for path in folder.rglob("*")
    }


def megatrons(folder, names, weights, size, seed=1234, seq_length=SEQ):
    """megatron-core's training samples."""
    from tests.data.test_megatron import megatron_splits

    blend = Blend(tuple(str(folder / name) for name in names), weights)
    dataset = megatron_splits(DataConfig(seq_length, train_blend=blend), [size, 0, 0], seed)[0]
    items = (dataset[index] for index in range(len(dataset)))
    return [(*item["tokens"].tolist(), item["labels"][-1].item()) for item in items]
