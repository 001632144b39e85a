"""How gradients become updates: optimizer, learning rate, precision and batch size."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from megazero.config import limits
from megazero.config.fp8 import Fp8Config
from megazero.config.setting import option
from megazero.config.values import NON_NEGATIVE, PROBABILITY, SWITCH, Kind, choice, integer

_ADAM, _MUON = ("optimizer", ("adam", "muon")), ("optimizer", "muon")
# By --muon-coefficient-type: a, b and c for each step of the iteration, over and over.
NEWTON_SCHULZ = {
    "simple": ((3.4445, -4.775, 2.0315),),
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


def _muon(name: str, kind: Kind, help: str, default: object = None, **details: Any) -> Any:
    return option(name, kind, help, default, needs=_MUON, resume="free", **details)


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adam", "sgd", "muon"] = option(
        "optimizer",
        choice("adam", "sgd", "muon", "dist_muon"),
        "adam is AdamW. muon leaves to AdamW all but the blocks' matrices, and dist_muon is muon "
        "with --use-distributed-optimizer.",
        "adam",
        resume="free",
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
    muon_momentum: float = _muon("muon_momentum", PROBABILITY, "Decay of Muon's momentum.", 0.9)
    muon_nesterov: bool = _muon(
        "muon_nesterov", SWITCH, "Look ahead, as Nesterov does.", aliases=("muon_use_nesterov",)
    )
    muon_steps: int = _muon("muon_num_ns_steps", integer(1, 99), "Steps of Newton-Schulz.", 5)
    muon_coefficients: str = _muon(
        "muon_coefficient_type", choice(*NEWTON_SCHULZ), "Theirs. simple is PyTorch's.", "quintic"
    )
    muon_scale: str = _muon(
        "muon_scale_mode",
        choice("spectral", "shape_scaling", "unit_rms_norm"),
        "An update's factor: the root of max(rows, columns), of max(1, rows / columns), or of "
        "rows / columns.",
        "spectral",
    )
    muon_extra_scale: float = _muon(
        "muon_extra_scale_factor",
        limits.DIVISOR,
        "A further factor. With spectral, 0.2 suits AdamW's learning rate.",
        1.0,
    )
    muon_whole_qkv: bool = _muon("muon_no_split_qkv", SWITCH, "Take q, k and v as one matrix.")
    muon_by_head: bool = _muon("muon_split_qkv_per_head", SWITCH, "Take each of their heads apart.")
    muon_skips_router: bool = option(
        "moe_router_skip_muon", SWITCH, "Leave routers to AdamW.", needs=_MUON, resume="free"
    )
    muon_fp32: bool = _muon("muon_fp32", SWITCH, "Iterate in fp32, and not in bf16.")

    @property
    def muon_qkv(self) -> Literal["whole", "apart", "heads"]:
        return "whole" if self.muon_whole_qkv else "heads" if self.muon_by_head else "apart"

    def state_copies(self, muon: bool) -> int:
        """The fp32 values that it keeps for an element: of Muon's matrices, or of the rest."""
        return 1 if muon else int(bool(self.momentum)) if self.kind == "sgd" else 2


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
    fp8: Fp8Config | None = None
    bit_exact: bool = False
    bit_exact_slices: int | None = None  # None until the run's start has settled it.

    @property
    def name(self) -> str:
        return f"{self.dtype} with FP8 ({self.fp8.recipe})" if self.fp8 else self.dtype


@dataclass(frozen=True)
class BatchSchedule:
    """The global batch size over the run, as (consumed samples, size) steps that start at 0."""

    steps: tuple[tuple[int, int], ...]
    epoch: int | None = None  # In samples. With one, each epoch ends with a step, short if need be.

    def full_size_at(self, consumed_samples: int) -> int:
        return self.steps[bisect_right(self.steps, consumed_samples, key=lambda s: s[0]) - 1][1]

    def size_at(self, consumed_samples: int) -> int:
        size = self.full_size_at(consumed_samples)
        return min(size, self.epoch - consumed_samples % self.epoch) if self.epoch else size

    @property
    def final_size(self) -> int:
        return self.steps[-1][1]

    def samples_after(self, iterations: int, start: int = 0) -> int:
        """The consumed samples after that many more iterations, if they are `start` now."""
        for size, count in self._phases(start):
            if count is None or iterations <= count:
                break
            iterations, start = iterations - count, start + count * size
        if count is None and self.epoch:
            epochs, iterations = divmod(iterations, -(-self.epoch // size))
            start += epochs * self.epoch
        return start + iterations * size

    def iterations_to(self, samples: int, start: int = 0) -> int:
        """The fewest iterations that bring the consumed samples from `start` up to `samples`."""
        done, left = 0, max(0, samples - start)
        for size, count in self._phases(start):
            if count is None or left <= count * size:
                break
            done, left = done + count, left - count * size
        if count is None and self.epoch:
            epochs, left = divmod(left, self.epoch)
            done += epochs * -(-self.epoch // size)
        return done - (-left // size)

    def _phases(self, consumed: int) -> Iterator[tuple[int, int | None]]:
        """Each batch size, and for how many iterations. The last starts an epoch, and has None."""
        while True:
            following = bisect_right(self.steps, consumed, key=lambda step: step[0])
            size, counts = self.size_at(consumed), []
            if following < len(self.steps):
                counts.append(-(-(self.steps[following][0] - consumed) // size))
            if self.epoch and (counts or consumed % self.epoch):
                counts.append((self.epoch - consumed % self.epoch) // size)
            if not counts:
                yield self.final_size, None
                return
            yield size, min(counts)
            consumed += min(counts) * size
