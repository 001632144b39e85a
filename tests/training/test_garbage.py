"""After the first step, full collections come only on the schedule that all ranks share."""

import gc
import os

from megazero.training import garbage
from megazero.training.job import prepare_job
from megazero.training.loop import train
from megazero.training.trainer import Trainer
from tests.config.runs import parse
from tests.metrics.runs import TINY, write_counting
from tests.ranks import run_ranks


def train_and_watch(folder):
    os.chdir(folder)
    garbage.INTERVAL, step = 3, Trainer.step
    thresholds, kept, frozen, collected = gc.get_threshold(), [], [], []

    def littering_step(trainer, *args):
        frozen.append(gc.get_freeze_count())
        if len(frozen) > 1 and trainer.topology.world.rank == 1:
            kept.append([[] for _ in range(120_000)])  # Enough for Python to start one.
        return step(trainer, *args)

    def watch(phase, about):
        if phase == "start" and about["generation"] == 2 and 1 < len(frozen) < 8:
            collected.append(len(frozen))

    Trainer.step = littering_step
    gc.callbacks.append(watch)
    train(prepare_job(f"{TINY} --train-iters 8".split(), 2))
    restored = gc.get_threshold() == thresholds and gc.isenabled() and not gc.get_freeze_count()
    return collected, frozen[1] > frozen[0], restored


def test_all_ranks_collect_at_the_same_steps_and_python_takes_over_afterwards(tmp_path):
    write_counting(tmp_path)
    assert run_ranks(2, train_and_watch, tmp_path) == [([3, 6], True, True)] * 2


def test_megatrons_flags_are_told_the_schedule():
    (notice,) = parse("--manual-gc-interval 5").notices
    assert f"every {garbage.INTERVAL} iterations" in notice
