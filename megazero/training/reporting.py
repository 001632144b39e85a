"""Opens the sinks that a run asks for, and hands each event to all of them."""

from pathlib import Path

from megazero.config.errors import UsageError
from megazero.training.sinks import LogLines, MetricsFile, Sink
from megazero.training.trainer import StepReport, Trainer


class Reporter(Sink):
    """Every rank has one and builds it together; on all but the last it has no sinks."""

    def __init__(self, trainer: Trainer) -> None:
        world, config = trainer.topology.world, trainer.config
        self._sinks: list[Sink] = []
        problem = None
        if world.rank == world.size - 1:
            self._sinks.append(LogLines(config))
            try:
                if path := config.logging.metrics_file:
                    self._sinks.append(MetricsFile(config, Path(path), trainer.progress.iteration))
            except UsageError as error:
                problem = str(error)
        if problem := world.broadcast_object(problem, root=world.size - 1):
            raise UsageError(problem)

    def notice(self, text: str) -> None:
        for sink in self._sinks:
            sink.notice(text)

    def step(self, report: StepReport, validation_loss: float | None) -> None:
        for sink in self._sinks:
            sink.step(report, validation_loss)

    def final_evaluation(self, iteration: int, split: str, loss: float) -> None:
        for sink in self._sinks:
            sink.final_evaluation(iteration, split, loss)

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()
