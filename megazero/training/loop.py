"""The training loop, as each rank runs it."""

from contextlib import closing

import torch

from megazero.data.splits import Samples
from megazero.topology.rendezvous import leave
from megazero.training.feed import Feed
from megazero.training.health import Health
from megazero.training.job import Job
from megazero.training.reporting import Reporter
from megazero.training.trainer import Trainer, join_job


def train(job: Job) -> None:
    config = job.config
    topology = join_job(config)
    feed = Feed(config, topology, job.eod)
    trainer = Trainer(config, topology)
    trainer.initialize_weights()
    progress, health = trainer.progress, Health(trainer)

    with closing(Reporter(trainer)) as reporter:
        for notice in (*job.notices, *feed.splits.notices, *trainer.kernel_choice.notices):
            reporter.notice(notice)

        with feed.training(progress.iteration, progress.consumed_samples) as steps:
            for batches in steps:
                report = trainer.step(batches)
                interval = config.training.eval_interval
                due = interval and report.iteration % interval == 0
                reporter.step(report, _validate(trainer, feed) if due else None)
                if problem := health.check(report, batches):
                    reporter.notice(problem)

        if (loss := _validate(trainer, feed)) is not None:
            reporter.final_evaluation(progress.iteration, "validation", loss)
        if feed.splits.test is not None:
            loss = _evaluate(trainer, feed, feed.splits.test, 0)
            reporter.final_evaluation(progress.iteration, "test", loss)

    trainer.engine.state.settle()
    topology.world.barrier()
    leave()


def _validate(trainer: Trainer, feed: Feed) -> float | None:
    """Each validation goes on where the last one stopped."""
    if feed.splits.valid is None:
        return None
    loss = _evaluate(trainer, feed, feed.splits.valid, trainer.progress.validation_samples)
    trainer.progress.validation_samples += feed.evaluation_size
    return loss


def _evaluate(trainer: Trainer, feed: Feed, samples: Samples, first: int) -> float:
    with feed.evaluation(samples, first) as steps:
        totals = torch.stack([trainer.engine.evaluate(batches) for batches in steps]).sum(0)
    trainer.topology.world.all_reduce(totals)
    loss, tokens = totals.tolist()
    return loss / max(tokens, 1)
