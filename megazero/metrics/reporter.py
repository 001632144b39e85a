"""Opens the sinks that a run asks for, measures what they need, and hands each event to all."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Self

from megazero.config.launchers import output_is_relayed
from megazero.data.mixed_samples import DatasetUse
from megazero.errors import UsageError
from megazero.log import escape_unencodable_output, logger
from megazero.metrics.metrics_file import MetricsFile
from megazero.metrics.profiler import Profiler
from megazero.metrics.sinks import Iteration, LogLines, Sink
from megazero.metrics.summary import summarize
from megazero.metrics.terminal import Terminal
from megazero.metrics.time_split import Stopwatch
from megazero.metrics.tracker import Tracker
from megazero.metrics.wandb_sink import WeightsAndBiases
from megazero.training.evaluation import Losses
from megazero.training.trainer import StepReport, Trainer


class Reporter:
    """Every rank has one and calls it together; on all but the last it has no sinks."""

    def __init__(
        self,
        trainer: Trainer,
        settings: Mapping[str, object],
        datasets: Sequence[DatasetUse] = (),
        metrics_backup: Path | None = None,
    ) -> None:
        """`settings` are the run's resolved flags."""
        topology, logging = trainer.topology, trainer.config.logging
        world = topology.world
        self._trainer, self._first = trainer, trainer.progress.iteration + 1
        self._summary = summarize(trainer, datasets)
        self._sinks: list[Sink] = []
        self._screen: Sink | None = None  # The sink that shows notices.
        self._stopwatch: Stopwatch | None = None
        self._profiler = Profiler(trainer, self._log)
        kept = logging.metrics_file or logging.tensorboard_dir or logging.wandb_project
        self._layer_norms = logging.layer_grad_norms and bool(kept)

        problem, notices = None, self._profiler.notices()
        if logging.layer_grad_norms and not kept:
            notices.append(
                "--log-layer-grad-norms has no effect without --metrics-file, --tensorboard-dir "
                "or --wandb-project"
            )
        if world.rank == world.size - 1:
            try:
                with topology.watchdog.busy("opening the logs"):
                    notices += self._open(settings, metrics_backup)
            except UsageError as error:
                problem = str(error)
        if problem := world.broadcast_object(problem, root=world.size - 1):
            raise UsageError(problem)
        if any(isinstance(sink, Tracker) for sink in self._sinks):
            self._stopwatch = Stopwatch(topology.device)
            topology.comm_stats.timed = self._stopwatch.timed
        self._each(lambda sink: sink.start(self._summary))
        for notice in notices:
            self.notice(notice)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:  # Stopping a trace waits for the device, which may be stuck.
            self._profiler.finish()
        for sink in reversed(self._sinks.copy()):  # The screen is last: the others may need it.
            self._tell(sink, lambda sink: sink.close(error_type is not None))

    def notice(self, text: str) -> None:
        """All ranks may give the same one: it is shown once."""
        if self._screen is not None:
            self._log(text)

    def rewind(self) -> None:
        """Drop what is logged past the present iteration, now that the run is bound to go on."""
        self._each(lambda sink: sink.rewind())

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Goes around a training step, and nothing else."""
        stopwatch = self._stopwatch if self._logs(self._trainer.progress.iteration + 1) else None
        with self._profiler.around_step(), stopwatch.running() if stopwatch else nullcontext():
            yield

    def step(self, report: StepReport, validation: Losses | None) -> None:
        logged, computed = self._logs(report.iteration), not report.skipped_by_request
        wanted = logged and computed and self._layer_norms
        norms = _by_layer(self._trainer.optimizer.grad_norms()) if wanted else {}
        if not self._sinks:
            return
        config, gpu, stopwatch = self._trainer.config, self._summary.gpu, self._stopwatch
        tokens = report.batch_size * config.data.seq_length if computed else math.nan
        tokens_per_second = tokens / report.seconds
        flops = self._summary.flops_per_token * tokens_per_second
        teraflops = flops / config.layout.world_size / 1e12
        iteration = Iteration(
            report=report,
            logged=logged,
            tokens_per_second=tokens_per_second,
            teraflops=teraflops,
            utilization=teraflops / gpu.teraflops if gpu else None,
            validation=validation,
            time_split=stopwatch.split(report.seconds) if stopwatch and logged else None,
            layer_grad_norms=norms,
        )
        self._each(lambda sink: sink.step(iteration))

    def final_evaluation(self, valid: Losses | None, test: Losses | None) -> None:
        iteration = self._trainer.progress.iteration
        if valid or test:
            self._each(lambda sink: sink.final_evaluation(iteration, valid, test))

    def _open(self, settings: Mapping[str, object], metrics_backup: Path | None) -> list[str]:
        """Returns notices. The metrics file is opened only once nothing else can be refused."""
        config, done = self._trainer.config, self._trainer.progress.iteration
        logging, notices = config.logging, []
        escape_unencodable_output()
        live = sys.stdout is not None and sys.stdout.isatty() and os.getenv("TERM") != "dumb"
        self._screen = (
            Terminal(config, done) if live and not output_is_relayed() else LogLines(config)
        )
        self._sinks.append(self._screen)
        metrics = None
        if logging.metrics_file:
            path = Path(logging.metrics_file)
            metrics = MetricsFile(path, None if config.training.skip_train else done)
        if logging.tensorboard_dir:
            try:
                from megazero.metrics.tensorboard_sink import TensorBoard
            except Exception as error:  # Not only ImportError: it may not suit the protobuf here.
                notices.append(
                    f"--tensorboard-dir has no effect: tensorboard does not load: {error}"
                )
            else:
                self._sinks.append(TensorBoard(Path(logging.tensorboard_dir)))
        if metrics:
            metrics.open(metrics_backup, notices.append)
            self._sinks.append(metrics)
        if logging.wandb_project:
            self._sinks.append(WeightsAndBiases(self._trainer, settings, self._log))
        return notices

    def _logs(self, iteration: int) -> bool:
        return iteration == self._first or iteration % self._trainer.config.logging.interval == 0

    def _log(self, text: str) -> None:
        """What only this rank knows."""
        if self._screen is not None and self._screen in self._sinks:
            self._tell(self._screen, lambda screen: screen.notice(text))
        else:
            logger.warning(text)

    def _each(self, event: Callable[[Sink], None]) -> None:
        for sink in self._sinks.copy():
            self._tell(sink, event)

    def _tell(self, sink: Sink, event: Callable[[Sink], None]) -> None:
        """A full disk or a reader that has gone costs a log, never the run."""
        if sink not in self._sinks:
            return
        try:
            event(sink)
        except OSError as error:
            self._sinks.remove(sink)
            if sink is self._screen:
                _discard_output()
            with suppress(OSError):
                sink.close(failed=True)
            self._log(f"cannot write {sink.label}: {error.strerror}; training goes on without it")


def _discard_output() -> None:
    """Else the flush at exit would fail too, and change the exit status."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _by_layer(norms: Mapping[str, float]) -> dict[str, float]:
    """From each parameter's: "layers.3.mlp.up.weight" is in "layers.3"."""
    layers = defaultdict(list)
    for name, norm in norms.items():
        first, second, *_ = name.split(".")
        layers[f"{first}.{second}" if second.isdigit() else first].append(norm)
    return {layer: math.hypot(*own) for layer, own in layers.items()}
