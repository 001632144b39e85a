"""The numbers that W&B and TensorBoard both get, under Megatron's names where it has one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict

from megazero.metrics.sinks import Iteration, Sink, perplexity
from megazero.training.evaluation import Losses

SAMPLES = "samples vs steps"


class Tracker(Sink, ABC):
    @abstractmethod
    def write(self, iteration: int, numbers: dict[str, float]) -> None:
        """All of `numbers` are finite."""

    def step(self, iteration: Iteration) -> None:
        report = iteration.report
        numbers: dict[str, float | None] = {
            "lm loss": report.loss,
            "learning-rate": report.learning_rate,
            "batch-size": report.batch_size,
            "loss-scale": report.loss_scale,
            "grad-norm": report.grad_norm,
            "skipped": int(report.skipped),
            SAMPLES: report.consumed_samples,
            "iteration-time": report.seconds,
            "tokens-per-second": iteration.tokens_per_second,
            "throughput": iteration.teraflops,
            "utilization": iteration.utilization,
            "mem-max-allocated-bytes": report.peak_memory_bytes,
        }
        if losses := iteration.validation:
            numbers |= _named("lm loss validation", losses)
            numbers["lm loss validation ppl"] = perplexity(losses.overall)
        if iteration.time_split is not None:
            numbers |= {f"time/{use}": time for use, time in asdict(iteration.time_split).items()}
        numbers |= {f"grad-norm/{name}": x for name, x in iteration.layer_grad_norms.items()}
        numbers |= {f"metrics/{name}": value for name, value in report.metrics.items()}
        self._write_finite(report.iteration, numbers)

    def final_evaluation(self, iteration: int, valid: Losses | None, test: Losses | None) -> None:
        for split, losses in (("validation", valid), ("test", test)):
            if losses:
                self._write_finite(iteration, _named(f"final/lm loss {split}", losses))

    def _write_finite(self, iteration: int, numbers: Mapping[str, float | None]) -> None:
        finite = {name: x for name, x in numbers.items() if x is not None and math.isfinite(x)}
        self.write(iteration, finite)


def _named(name: str, losses: Losses) -> dict[str, float]:
    return {name: losses.overall} | {f"{name}/{own}": x for own, x in losses.by_dataset.items()}
