"""Where a run's numbers go. Only the last rank has sinks, as in Megatron."""

import math
import statistics
from dataclasses import dataclass
from datetime import datetime

from megazero.config.run import RunConfig
from megazero.log import prefixed
from megazero.metrics.summary import Summary
from megazero.metrics.time_split import TimeSplit
from megazero.models.balancing import BY_LAYER
from megazero.training.evaluation import Losses
from megazero.training.trainer import StepReport


@dataclass(frozen=True)
class Iteration:
    """A step, and all that was measured around it."""

    report: StepReport
    logged: bool  # The first of a start, or one at --log-interval.
    tokens_per_second: float  # NaN for an iteration that was passed over.
    teraflops: float  # The model's, for each device: recomputation does not count.
    utilization: float | None  # None where the device's peak is not known.
    validation: Losses | None
    time_split: TimeSplit | None
    layer_grad_norms: dict[str, float]


class Sink:
    """One that raises OSError is dropped, and training goes on."""

    label = "standard output"

    def start(self, summary: Summary) -> None:
        """Before anything else."""

    def rewind(self) -> None:
        """Before the first step. What it holds of later iterations is void."""

    def notice(self, text: str) -> None:
        """Something that the user should hear."""

    def step(self, iteration: Iteration) -> None:
        """After each step, and after the evaluation that followed it, if one did."""

    def final_evaluation(self, iteration: int, valid: Losses | None, test: Losses | None) -> None:
        """At the end of the run, or in place of it with --skip-train. One at least is given."""

    def close(self, failed: bool) -> None:
        """Called however the run ends."""


def perplexity(loss: float) -> float:
    return math.exp(min(20, loss))


class LogLines(Sink):
    """Megatron's lines, which existing parsers read."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._interval: list[Iteration] = []

    def start(self, summary: Summary) -> None:
        for subject, text in summary.rows.items():
            self.notice(f"{subject}: {text}")

    def notice(self, text: str) -> None:
        print(prefixed(text), flush=True)

    def step(self, iteration: Iteration) -> None:
        number = iteration.report.iteration
        self._interval.append(iteration)
        if iteration.logged:
            print(self._line(), flush=True)
        if number % self._config.logging.interval == 0:  # The first line does not end an interval.
            self._interval = []
        self._evaluation(f"iteration {number}", iteration.validation)

    def final_evaluation(self, iteration: int, valid: Losses | None, test: Losses | None) -> None:
        self._evaluation(f"iteration {iteration} on validation set", valid)
        self._evaluation(f"iteration {iteration} on test set", test)

    def _line(self) -> str:
        reports = [iteration.report for iteration in self._interval]
        config, last = self._config, reports[-1]
        run = [iteration for iteration in self._interval if not iteration.report.skipped_by_request]
        milliseconds = 1000 * statistics.fmean(
            each.report.seconds for each in run or self._interval
        )
        trained = [report for report in reports if not report.skipped]
        losses = [report.loss for report in trained]
        teraflops = statistics.harmonic_mean([each.teraflops for each in run] or [0])
        not_finite = sum(not math.isfinite(each.report.loss) for each in run)
        fields = [
            f"iteration {last.iteration:8d}/{config.training.iterations:8d}",
            f"consumed samples: {last.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {milliseconds:.1f}",
            config.logging.throughput and f"throughput per GPU (TFLOP/s/GPU): {teraflops:.1f}",
            f"learning rate: {last.next_learning_rate:.6E}",
            f"global batch size: {last.batch_size:5d}",
            losses and f"lm loss: {statistics.fmean(losses):.6E}",
            *(
                f"{name}: {statistics.fmean(report.metrics[name] for report in trained):.6E}"
                for name in (trained[0].metrics if trained else ())
                if not name.startswith(BY_LAYER)
            ),
            f"loss scale: {last.loss_scale:.1f}",
            not last.skipped and f"grad norm: {last.grad_norm:.3f}",
            f"number of skipped iterations: {len(reports) - len(losses):3d}",
            f"number of nan iterations: {not_finite:3d}",
        ]
        stamp = f" [{datetime.now():%Y-%m-%d %H:%M:%S.%f}]"
        return stamp + "".join(f" {field} |" for field in fields if field)

    def _evaluation(self, label: str, losses: Losses | None) -> None:
        def line(name: str, loss: float) -> str:
            return (
                f" {name} loss at {label} | lm loss value: {loss:.6E} | "
                f"lm loss PPL: {perplexity(loss):.6E} | "
            )

        if losses is None:
            return
        lines = [line("validation", losses.overall)]
        rule = "-" * (len(lines[0]) + 1)
        for number, (dataset, loss) in enumerate(losses.by_dataset.items()):
            lines.append(f"{line(f'validation-{number}', loss)}dataset: {dataset} | ")
        print(rule, *lines, rule, sep="\n", flush=True)
