"""What a person at a terminal sees: the summary, then live progress."""

import statistics
import time
from collections import deque
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from megazero.config.run import RunConfig
from megazero.config.units import in_units
from megazero.log import prefixed
from megazero.metrics.sinks import Iteration, Sink, perplexity
from megazero.metrics.summary import Summary
from megazero.training.evaluation import Losses

_PACE_STEPS = 100  # The time left follows the pace of the last N steps.


class Terminal(Sink):
    def __init__(self, config: RunConfig, iteration: int) -> None:
        self._total, self._done = config.training.iterations, iteration
        self._trains = not config.training.skip_train
        self._latest: Iteration | None = None
        self._losses: list[float] = []
        self._ends: deque[float] = deque(maxlen=_PACE_STEPS)
        self._console = Console(markup=False, highlight=False, emoji=False)
        # Drawn by rich's thread, so a fast step pays nothing. A stall's diagnosis goes to stderr,
        # which must not wait for the display's lock.
        self._live = Live(
            console=self._console,
            get_renderable=self._display,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def start(self, summary: Summary) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold cyan")
        for row in summary.rows.items():
            table.add_row(*row)
        self._console.print(table)
        if self._trains:
            self._live.start()
        self._console.show_cursor()  # A rank that is killed could not bring it back.

    def notice(self, text: str) -> None:
        self._console.print(prefixed(text), style="yellow", soft_wrap=True)

    def step(self, iteration: Iteration) -> None:
        report = iteration.report
        self._ends.append(time.monotonic())
        self._done = report.iteration
        if not report.skipped_by_request:
            self._latest = iteration
        if not report.skipped:
            self._losses.append(report.loss)
        if iteration.logged and self._losses:
            self._record(
                report.iteration,
                f"loss {statistics.fmean(self._losses):.4f}  grad norm {report.grad_norm:.3f}  "
                f"learning rate {report.learning_rate:.2e}",
            )
            self._losses = []
        self._evaluation(report.iteration, "validation", iteration.validation)

    def final_evaluation(self, iteration: int, valid: Losses | None, test: Losses | None) -> None:
        self._evaluation(iteration, "validation", valid)
        self._evaluation(iteration, "test", test)

    def close(self, failed: bool) -> None:
        self._live.stop()

    def _evaluation(self, iteration: int, split: str, losses: Losses | None) -> None:
        if losses is None:
            return
        each = {f"  on {dataset}": loss for dataset, loss in losses.by_dataset.items()}
        for where, loss in ({"": losses.overall} | each).items():
            text = f"{split} loss {loss:.4f}  perplexity {perplexity(loss):.2f}{where}"
            self._record(iteration, text)

    def _record(self, iteration: int, text: str) -> None:
        self._console.print(f"iteration {iteration:>{len(str(self._total))}}  {text}")

    def _display(self) -> Group:
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            ProgressBar(self._total, self._done, width=30),
            Text(f"{self._done}/{self._total}", "bold"),
            self._time_left(),
        )
        return Group(bar, Text(self._speed(), "dim", no_wrap=True))

    def _time_left(self) -> str:
        """By the clock, so evaluation and saving count. The slow first step does not."""
        ends = self._ends.copy()
        if len(ends) < 2:
            return ""
        pace = (ends[-1] - ends[0]) / (len(ends) - 1)
        return f"{timedelta(seconds=round(pace * (self._total - self._done)))} left"

    def _speed(self) -> str:
        if (latest := self._latest) is None:
            return "starting"
        peak = f" ({latest.utilization:.0%})" if latest.utilization else ""
        return (
            f"loss {latest.report.loss:.4f}  {latest.tokens_per_second:,.0f} tokens/s  "
            f"{latest.teraflops:.3g} TFLOP/s{peak}  {in_units(latest.report.peak_memory_bytes)}"
        )
