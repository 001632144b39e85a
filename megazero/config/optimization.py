"""How gradients become updates: optimizer, learning rate, precision and batch size."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from megazero.config import limits
from megazero.config.setting import option
from megazero.config.values import NON_NEGATIVE, PROBABILITY, choice

_ADAM = ("optimizer", "adam")


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adam", "sgd"] = option(
        "optimizer", choice("adam", "sgd"), "adam is AdamW.", "adam", resume="free"
    )
    weight_decay: float = option(
        "weight_decay",
        limits.FACTOR,
        "For every parameter of two or more dimensions.",
        0.01,
        resume="free",
    )
    beta1: float = option(
        "adam_beta1", PROBABILITY, "Decay of the mean gradient.", 0.9, needs=_ADAM, resume="free"
    )
    beta2: float = option(
        "adam_beta2",
        PROBABILITY,
        "Decay of the mean squared gradient.",
        0.999,
        needs=_ADAM,
        resume="free",
    )
    epsilon: float = option(
        "adam_eps", limits.DIVISOR, "Added to Adam's denominator.", 1e-8, needs=_ADAM, resume="free"
    )
    momentum: float = option(
        "sgd_momentum", PROBABILITY, "Momentum.", 0.9, needs=("optimizer", "sgd"), resume="free"
    )
    clip_norm: float = option(
        "clip_grad",
        NON_NEGATIVE,
        "Limit on the global gradient norm; 0 is none.",
        1.0,
        resume="free",
    )


@dataclass(frozen=True)
class LearningRateConfig:
    """Every length is in samples of successful updates, whichever unit the flag used."""

    peak: float
    decay_samples: float  # Includes the warm-up.
    floor: float = 0.0
    style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "linear"
    warmup_samples: float = 0.0
    warmup_start: float = 0.0
    wsd_samples: float = 0.0
    wsd_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    embedding_peak: float | None = None  # For the embeddings and the output layer.
    embedding_floor: float | None = None
    # What the decay's length was given in. A new batch size or sequence length keeps its place.
    unit: Literal["iterations", "samples", "tokens"] = "samples"
    # The flags that the lengths follow from, with their values.
    stated: str = field(default="", compare=False)


@dataclass(frozen=True)
class LossScaleConfig:
    initial: float = 2.0**32
    dynamic: bool = True
    minimum: float = 1.0
    window: int = 1000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False  # Every good step refills the hysteresis.


@dataclass(frozen=True)
class PrecisionConfig:
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    loss_scale: LossScaleConfig | None = None


@dataclass(frozen=True)
class BatchSchedule:
    """The global batch size over the run, as (consumed samples, size) steps that start at 0."""

    steps: tuple[tuple[int, int], ...]

    def size_at(self, consumed_samples: int) -> int:
        return self.steps[bisect_right(self.steps, consumed_samples, key=lambda s: s[0]) - 1][1]

    @property
    def final_size(self) -> int:
        return self.steps[-1][1]

    def samples_after(self, iterations: int, start: int = 0) -> int:
        """The consumed samples after that many more iterations, if they are `start` now."""
        done, consumed, size = [phase for phase in self._phases(start) if phase[0] <= iterations][
            -1
        ]
        return consumed + (iterations - done) * size

    def iterations_to(self, samples: int, start: int = 0) -> int:
        """The fewest iterations that bring the consumed samples from `start` up to `samples`."""
        if samples <= start:
            return 0
        done, consumed, size = [phase for phase in self._phases(start) if phase[1] <= samples][-1]
        return done - (consumed - samples) // size

    def _phases(self, consumed: int) -> Iterator[tuple[int, int, int]]:
        """The iterations done and samples consumed when each batch size starts, and that size."""
        done = 0
        for (_, size), (threshold, _) in pairwise(self.steps):
            yield done, consumed, size
            count = max(0, -(-(threshold - consumed) // size))
            done, consumed = done + count, consumed + count * size
        yield done, consumed, self.final_size
