"""The training loop, as each rank runs it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from megazero.config import hub
from megazero.distributed.agreement import require_agreement
from megazero.distributed.rendezvous import leave
from megazero.errors import UsageError
from megazero.metrics.reporter import Reporter
from megazero.pipeline.batch import MicroBatch
from megazero.training.evaluation import Interrupted, Losses, evaluate
from megazero.training.garbage import scheduled_collections
from megazero.training.health import Health, Unhealthy
from megazero.training.job import Job
from megazero.training.resuming import Run, start_run
from megazero.training.save_folder import SaveFolder, locked, unused_name
from megazero.training.saving import Saver
from megazero.training.starting import lies_in
from megazero.training.stopping import Stopping
from megazero.training.trainer import StepReport, join_job


def train(job: Job) -> None:
    """With --skip-train, it only evaluates."""
    config, save = job.config, job.config.checkpoint.save
    hub.pins |= job.pins
    topology = join_job(config)
    require_agreement(topology, job.common_settings())
    stopping = Stopping(config.checkpoint, topology.watchdog)
    with locked(save, topology) as lock_notices:
        run = start_run(job, topology)
        trainer, loaders = run.trainer, run.loaders
        if config.training.skip_train and not loaders.valid:
            raise UsageError("; ".join(["there is nothing to evaluate", *loaders.notices]))
        folder = SaveFolder(run, Path(save)) if save else None
        settings = run.metadata.job.settings
        # Opening the logs is the last thing that may refuse the command.
        with Reporter(trainer, settings, loaders.uses, _metrics_backup(run, folder)) as reporter:
            kernel_notices = trainer.kernel_choice.notices
            for text in chain(
                job.notices, lock_notices, kernel_notices, run.notices, loaders.notices
            ):
                reporter.notice(text)
            stopping.notice = reporter.notice
            saver = Saver(run, folder, reporter.notice)
            # Only now: after a kill in between, the old run must still have its metrics.
            reporter.rewind()
            if config.training.skip_train:
                valid, test = (evaluate(trainer, loaders, s) for s in (loaders.valid, loaders.test))
                reporter.final_evaluation(valid, test)
            else:
                _Loop(run, reporter, saver, stopping).run()
            trainer.engine.state.synchronize()
            topology.world.barrier()
            leave()  # Before the reporter closes: no rank is to wait for W&B's last upload.


def _metrics_backup(run: Run, folder: SaveFolder | None) -> Path | None:
    """Where to keep the metrics file, should this start drop lines from it.

    A plain resume drops only the iterations that a crash has lost, and computes them again. A
    branch may share the file with its parent, whose lines it would drop.
    """
    name = run.trainer.config.logging.metrics_file
    if name is None:
        return None
    path = Path(name)
    if folder and folder.displaced:
        return folder.aside / path.name
    origin = run.start.origin
    elsewhere = origin and folder and not lies_in(Path(origin["path"]), folder.root)
    if run.resumed and not (run.branched or run.start.named or (run.start.requeued and elsewhere)):
        return None
    return path.with_name(unused_name(path.parent, f"{path.name}."))


class _Loop:
    def __init__(self, run: Run, reporter: Reporter, saver: Saver, stopping: Stopping) -> None:
        self._trainer, self._loaders = run.trainer, run.loaders
        self._reporter, self._saver, self._stopping = reporter, saver, stopping
        self._health = Health(run.trainer)
        self._last_batches: Sequence[MicroBatch] = ()

    def run(self) -> None:
        self._trainer.topology.watchdog.catch_termination()
        try:
            stopped = self._iterate()
        except Unhealthy:
            self._saver.finish()  # A save in the background holds an earlier state.
            raise
        if self._trainer.progress.iteration and not self._trainer.progress.trained_samples:
            self._reporter.notice("every step so far was skipped, so the weights have not changed")
        self._saver.save()
        if stopped := stopped or self._evaluate_at_end():
            self._reporter.notice(stopped)
        last = self._last_batches
        self._saver.finish(lambda: bool(last) and self._health.forward_is_finite(last))

    def _iterate(self) -> str | None:
        """Train to the last iteration, or else say what stopped the run."""
        progress, training = self._trainer.progress, self._trainer.config.training
        with self._loaders.training(progress) as steps, scheduled_collections() as collect_garbage:
            for batches in steps:
                report, losses = self._step(batches), None
                if training.eval_interval and report.iteration % training.eval_interval == 0:
                    try:
                        losses = self._validate(report.signals.terminated)
                    except Interrupted:
                        report = replace(report, signals=report.signals._replace(terminated=True))
                self._reporter.step(report, losses)
                if problem := self._health.check(report, batches):
                    self._reporter.notice(problem)
                self._saver.after_step(report)
                if stopped := self._stopping.exit_reason(report, training.iterations):
                    return stopped
                collect_garbage(report.iteration)
        return None

    def _step(self, batches: Sequence[MicroBatch]) -> StepReport:
        trainer, iteration = self._trainer, self._trainer.progress.iteration + 1
        trainer.topology.watchdog.step = iteration
        with self._reporter.measuring():
            if trainer.config.training.skips(iteration):
                return trainer.skip_iteration(lambda: self._stopping.signals(self._saver.writing))
            self._last_batches = batches
            return trainer.step(batches, lambda: self._stopping.signals(self._saver.writing))

    def _validate(self, stopping: bool = False) -> Losses | None:
        """Each validation goes on where the last one stopped, or would have."""
        progress, loaders = self._trainer.progress, self._loaders
        first = progress.validation_samples
        progress.validation_samples += loaders.evaluation_size if loaders.valid else 0
        if stopping:  # A signal leaves no time to evaluate: the launcher's kill follows it.
            raise Interrupted
        return evaluate(self._trainer, loaders, loaders.valid, first, self._must_stop)

    def _evaluate_at_end(self) -> str | None:
        """Says what stopped it, if anything did."""
        try:
            valid = self._validate()
            test = evaluate(self._trainer, self._loaders, self._loaders.test, 0, self._must_stop)
        except Interrupted:
            return "training is complete, but a signal stopped the final evaluation"
        self._reporter.final_evaluation(valid, test)
        return None

    def _must_stop(self) -> bool:
        return self._stopping.signals(self._saver.writing).terminated
