"""--profile: a PyTorch trace of a few iterations, from one rank of each pipeline stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from megazero.config.units import in_units
from megazero.training.trainer import Trainer


class Profiler:
    def __init__(self, trainer: Trainer, log: Callable[[str], None]) -> None:
        config, topology = trainer.config, trainer.topology
        self._trainer, self._log = trainer, log
        self._trace: profiler.profile | None = None
        self._first = 0  # The trace's first iteration.
        self._folder = Path(config.logging.tensorboard_dir or config.checkpoint.save or ".")
        # The last of each stage, so that the rank that reports is among them.
        chosen = all(group.rank == group.size - 1 for group in (topology.tensor, topology.zero))
        steps = config.logging.profile_steps
        self._window = range(*steps) if steps and chosen else range(0)  # In iterations done.

    def notices(self) -> list[str]:
        window, done = self._window, self._trainer.progress.iteration
        total = self._trainer.config.training.iterations
        if not window or max(window.start, done) < min(window.stop, total):
            return []
        return [
            f"--profile has no effect: it traces iterations {window.start + 1} to {window.stop}, "
            f"and this run does {done + 1} to {total}; set --profile-step-start and -end"
        ]

    @contextmanager
    def around_step(self) -> Iterator[None]:
        done = self._trainer.progress.iteration
        if done not in self._window:
            yield
            return
        if self._trace is None:
            self._trace, self._first = profiler.profile(record_shapes=True), done + 1
            with self._trainer.topology.watchdog.busy("starting the profiler"):
                self._trace.start()
        with profiler.record_function(f"iteration {done + 1}"):
            yield
        if done + 1 in (self._window.stop, self._trainer.config.training.iterations):
            self.finish()

    def finish(self) -> None:
        """Write the trace, if one is running."""
        trace, self._trace = self._trace, None
        if trace is None:
            return
        topology, last = self._trainer.topology, self._trainer.progress.iteration
        name = f"rank{topology.world.rank}.iterations{self._first}-{last}.pt.trace.json"
        path = self._folder / "profile" / name
        with topology.watchdog.busy("writing the profiler's trace"):
            # An operation that ends after the profiler writes its end time into freed memory.
            self._trainer.engine.state.synchronize()
            trace.stop()
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                trace.export_chrome_trace(str(path))
                size = path.stat().st_size  # The exporter only logs some of its failures.
            except (OSError, RuntimeError) as error:
                self._log(f"--profile: cannot write the trace: {error}")
            else:
                self._log(f"--profile: wrote {path} ({in_units(size)})")
