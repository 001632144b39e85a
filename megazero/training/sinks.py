"""Where a run's numbers go. Only the last rank has sinks, as in Megatron."""

import json
import math
import statistics
from datetime import datetime
from pathlib import Path

from megazero.config.errors import UsageError
from megazero.config.run import RunConfig
from megazero.models.cost import flops_per_token
from megazero.training.trainer import StepReport


class Sink:
    def notice(self, text: str) -> None:
        """Something that the user should hear."""

    def step(self, report: StepReport, validation_loss: float | None) -> None:
        """An iteration, with the evaluation that followed it, if one did."""

    def final_evaluation(self, iteration: int, split: str, loss: float) -> None:
        """The "validation" or "test" loss at the end of the run."""

    def close(self) -> None:
        """Called however the run ends."""


def tokens_per_second(config: RunConfig, report: StepReport) -> float:
    return report.batch_size * config.data.seq_length / report.seconds


def teraflops_per_rank(config: RunConfig, report: StepReport) -> float:
    """Model FLOP/s: recomputation does not count."""
    flops = flops_per_token(config.model, config.data.seq_length)
    return flops * tokens_per_second(config, report) / config.layout.world_size / 1e12


class LogLines(Sink):
    """Megatron's lines, which existing parsers read."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._interval: list[StepReport] = []

    def notice(self, text: str) -> None:
        print(f"megazero: {text}", flush=True)

    def step(self, report: StepReport, validation_loss: float | None) -> None:
        self._interval.append(report)
        if report.iteration % self._config.logging.interval == 0:
            print(self._line(), flush=True)
            self._interval = []
        if validation_loss is not None:
            self._evaluation(f"iteration {report.iteration}", validation_loss)

    def final_evaluation(self, iteration: int, split: str, loss: float) -> None:
        self._evaluation(f"iteration {iteration} on {split} set", loss)

    def _line(self) -> str:
        config, reports, last = self._config, self._interval, self._interval[-1]
        milliseconds = 1000 * statistics.fmean(report.seconds for report in reports)
        losses = [report.loss for report in reports if not report.skipped]
        teraflops = statistics.harmonic_mean([teraflops_per_rank(config, r) for r in reports])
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
            f"lm loss PPL: {math.exp(min(20, loss)):.6E} | "
        )
        rule = "-" * (len(line) + 1)
        print(rule, line, rule, sep="\n", flush=True)


class MetricsFile(Sink):
    """JSON Lines, one an iteration. A number that is not finite is null, as JSON has none."""

    def __init__(self, config: RunConfig, path: Path, iteration: int) -> None:
        """Lines past `iteration` are dropped: the run is about to write them again."""
        self._config = config
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file():
                _truncate_after(path, iteration)
            self._file = path.open("a", buffering=1)
        except OSError as error:
            raise UsageError(f"cannot write --metrics-file {path}: {error.strerror}") from None

    def step(self, report: StepReport, validation_loss: float | None) -> None:
        line = {
            "iteration": report.iteration,
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "learning_rate": report.learning_rate,
            "consumed_samples": report.consumed_samples,
            "skipped": report.skipped,
            "step_seconds": report.seconds,
            "tokens_per_second": tokens_per_second(self._config, report),
            "peak_memory_bytes": report.peak_memory_bytes,
        }
        if validation_loss is not None:
            line["validation_loss"] = validation_loss
        finite = {key: value if math.isfinite(value) else None for key, value in line.items()}
        self._file.write(json.dumps(finite) + "\n")

    def close(self) -> None:
        self._file.close()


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
