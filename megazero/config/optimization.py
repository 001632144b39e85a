"""How gradients become updates: optimizer, learning rate, precision and batch size."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adam", "sgd"] = "adam"  # "adam" is AdamW, as in Megatron.
    weight_decay: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    momentum: float = 0.9
    clip_norm: float = 1.0  # 0 turns clipping off.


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
        return next(size for start, size in reversed(self.steps) if consumed_samples >= start)

    @property
    def final_size(self) -> int:
        return self.steps[-1][1]
