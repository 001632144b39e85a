"""The training loop, as each rank runs it."""

from itertools import chain

import torch

from megazero.config import hub
from megazero.data.samples import Samples
from megazero.distributed.agreement import require_agreement
from megazero.distributed.rendezvous import leave
from megazero.metrics.reporter import Reporter
from megazero.training.data_loaders import DataLoaders
from megazero.training.garbage import scheduled_collections
from megazero.training.health import Health, Unhealthy
from megazero.training.job import Job
from megazero.training.resuming import start_run
from megazero.training.run_metadata import RunMetadata
from megazero.training.saving import Saver
from megazero.training.stopping import Stopping
from megazero.training.trainer import Trainer, join_job


def train(job: Job) -> None:
    config = job.config
    hub.pins |= job.pins
    topology = join_job(config)
    require_agreement(topology, job.common_settings())
    stopping = Stopping(config.checkpoint, topology.watchdog)
    loaders = DataLoaders(config, topology, job.eod)
    record = RunMetadata(job, loaders.splits)
    start = start_run(record, topology)
    trainer = start.trainer

    with Reporter(trainer, job.settings) as reporter:
        notices = job.notices, loaders.splits.notices, trainer.kernel_choice.notices, start.notices
        for notice in chain(*notices):
            reporter.notice(notice)
        saver = Saver(record, start, reporter.notice)
        topology.watchdog.catch_termination()
        try:
            stopped = _iterate(trainer, loaders, reporter, saver, stopping)
        except Unhealthy:
            saver.finish()  # A save in the background holds an earlier state.
            raise
        saver.save()
        if stopped:
            reporter.notice(stopped)
        else:
            _evaluate_at_end(trainer, loaders, reporter)
        saver.finish()

        trainer.engine.state.synchronize()
        topology.world.barrier()
        leave()  # Before the reporter closes: no rank is to wait for W&B's last upload.


def _iterate(
    trainer: Trainer, loaders: DataLoaders, reporter: Reporter, saver: Saver, stopping: Stopping
) -> str | None:
    """Train to the last iteration, or else say what stopped the run."""
    progress, health = trainer.progress, Health(trainer)
    training = trainer.config.training
    with (
        loaders.training(progress.iteration, progress.consumed_samples) as steps,
        scheduled_collections() as collect_garbage,
    ):
        for batches in steps:
            trainer.topology.watchdog.step = progress.iteration + 1
            with reporter.measuring():
                report = trainer.step(batches, lambda: stopping.flags(saver.writing))
            due = training.eval_interval and report.iteration % training.eval_interval == 0
            # A signal leaves no time to evaluate: the launcher's kill follows it.
            loss = _validate(trainer, loaders, skip=report.flags.terminated) if due else None
            reporter.step(report, loss)
            if problem := health.check(report, batches):
                reporter.notice(problem)
            saver.after_step(report.flags.writing)
            if stopped := stopping.verdict(report, training.iterations):
                return stopped
            collect_garbage(report.iteration)
    return None


def _evaluate_at_end(trainer: Trainer, loaders: DataLoaders, reporter: Reporter) -> None:
    iteration = trainer.progress.iteration
    if (loss := _validate(trainer, loaders)) is not None:
        reporter.final_evaluation(iteration, "validation", loss)
    if loaders.splits.test is not None:
        reporter.final_evaluation(
            iteration, "test", _evaluate(trainer, loaders, loaders.splits.test, 0)
        )


def _validate(trainer: Trainer, loaders: DataLoaders, *, skip: bool = False) -> float | None:
    """Each validation goes on where the last one stopped."""
    if loaders.splits.valid is None:
        return None
    first = trainer.progress.validation_samples
    trainer.progress.validation_samples += loaders.evaluation_size
    return None if skip else _evaluate(trainer, loaders, loaders.splits.valid, first)


def _evaluate(trainer: Trainer, loaders: DataLoaders, samples: Samples, first: int) -> float:
    with loaders.evaluation(samples, first) as steps:
        totals = torch.stack([trainer.engine.evaluate(batches) for batches in steps]).sum(0)
    trainer.topology.world.all_reduce(totals)
    loss, tokens = totals.tolist()
    return loss / max(tokens, 1)
