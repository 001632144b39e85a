"""Where a run's numbers go. Only the last rank has sinks, as in Megatron."""

import json
import math
import statistics
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from megazero.config.run import RunConfig
from megazero.errors import UsageError
from megazero.metrics.summary import Summary
from megazero.metrics.time_split import TimeSplit
from megazero.training.trainer import StepReport


@dataclass(frozen=True)
class Iteration:
    """A step, and all that was measured around it."""

    report: StepReport
    logged: bool  # The first of a start, or one at --log-interval.
    tokens_per_second: float
    teraflops: float  # The model's, for each device: recomputation does not count.
    utilization: float | None  # None where the device's peak is not known.
    validation_loss: float | None
    time_split: TimeSplit | None
    layer_grad_norms: dict[str, float]


class Sink:
    """One that raises OSError is dropped, and training goes on."""

    label = "standard output"

    def start(self, summary: Summary) -> None:
        """Before anything else."""

    def notice(self, text: str) -> None:
        """Something that the user should hear."""

    def step(self, iteration: Iteration) -> None:
        """After each step, and after the evaluation that followed it, if one did."""

    def final_evaluation(self, iteration: int, split: str, loss: float) -> None:
        """The "validation" or "test" loss at the end of the run."""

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
        print(f"megazero: {text}", flush=True)

    def step(self, iteration: Iteration) -> None:
        number = iteration.report.iteration
        self._interval.append(iteration)
        if iteration.logged:
            print(self._line(), flush=True)
        if number % self._config.logging.interval == 0:  # The first line does not end an interval.
            self._interval = []
        if iteration.validation_loss is not None:
            self._evaluation(f"iteration {number}", iteration.validation_loss)

    def final_evaluation(self, iteration: int, split: str, loss: float) -> None:
        self._evaluation(f"iteration {iteration} on {split} set", loss)

    def _line(self) -> str:
        reports = [iteration.report for iteration in self._interval]
        config, last = self._config, reports[-1]
        milliseconds = 1000 * statistics.fmean(report.seconds for report in reports)
        losses = [report.loss for report in reports if not report.skipped]
        teraflops = statistics.harmonic_mean([iteration.teraflops for iteration in self._interval])
        fields = [
            f"iteration {last.iteration:8d}/{config.training.iterations:8d}",
            f"consumed samples: {last.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {milliseconds:.1f}",
            config.logging.throughput and f"throughput per GPU (TFLOP/s/GPU): {teraflops:.1f}",
            f"learning rate: {last.next_learning_rate:.6E}",
            f"global batch size: {last.batch_size:5d}",
            losses and f"lm loss: {statistics.fmean(losses):.6E}",
            f"loss scale: {last.loss_scale:.1f}",
            not last.skipped and f"grad norm: {last.grad_norm:.3f}",
            f"number of skipped iterations: {len(reports) - len(losses):3d}",
            f"number of nan iterations: {sum(not math.isfinite(r.loss) for r in reports):3d}",
        ]
        stamp = f" [{datetime.now():%Y-%m-%d %H:%M:%S.%f}]"
        return stamp + "".join(f" {field} |" for field in fields if field)

    def _evaluation(self, label: str, loss: float) -> None:
        line = (
            f" validation loss at {label} | lm loss value: {loss:.6E} | "
            f"lm loss PPL: {perplexity(loss):.6E} | "
        )
        rule = "-" * (len(line) + 1)
        print(rule, line, rule, sep="\n", flush=True)


class MetricsFile(Sink):
    """JSON Lines, one an iteration. A number that is not finite is null, as JSON has none."""

    def __init__(self, path: Path, iteration: int) -> None:
        """Lines past `iteration` are dropped: the run is about to write them again."""
        self.label = f"--metrics-file {path}"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file():
                _truncate_after(path, iteration)
            self._file = path.open("a", buffering=1)
        except OSError as error:
            raise UsageError(f"cannot write {self.label}: {error.strerror}") from None

    def step(self, iteration: Iteration) -> None:
        report = iteration.report
        numbers = {
            "iteration": report.iteration,
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "learning_rate": report.learning_rate,
            "consumed_samples": report.consumed_samples,
            "skipped": report.skipped,
            "step_seconds": report.seconds,
            "tokens_per_second": iteration.tokens_per_second,
            "peak_memory_bytes": report.peak_memory_bytes,
        }
        if iteration.validation_loss is not None:
            numbers["validation_loss"] = iteration.validation_loss
        line = _finite(numbers)
        if iteration.layer_grad_norms:
            line["layer_grad_norms"] = _finite(iteration.layer_grad_norms)
        self._file.write(json.dumps(line) + "\n")

    def close(self, failed: bool) -> None:
        self._file.close()


def _finite(numbers: dict[str, float]) -> dict[str, object]:
    return {key: value if math.isfinite(value) else None for key, value in numbers.items()}


def _truncate_after(path: Path, iteration: int) -> None:
    with path.open("r+b") as file:
        kept = 0
        for line in file:
            torn = not line.endswith(b"\n") and b'{"iteration":'.startswith(line[:13])
            try:
                if torn or json.loads(line)["iteration"] > iteration:
                    break
            except (ValueError, KeyError, TypeError):
                raise UsageError(
                    f"--metrics-file {path} holds something other than metrics; name another file"
                ) from None
            kept += len(line)
        file.truncate(kept)
