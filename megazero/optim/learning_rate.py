"""Megatron's learning-rate schedules, as a function of the samples trained on."""

import math

from megazero.config.optimization import LearningRateConfig

# The share of (peak - floor) that is left when this much of the decay has passed.
_DECAYS = {
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "exponential": lambda passed: 2 * 0.5**passed - 1,
    "minus_sqrt": lambda passed: 1 - math.sqrt(passed),
}


def learning_rate(config: LearningRateConfig, samples: float, *, embedding: bool = False) -> float:
    peak, floor, warmup = config.peak, config.floor, config.warmup_samples
    if embedding and config.embedding_peak is not None:
        peak = config.embedding_peak
        floor = floor if config.embedding_floor is None else config.embedding_floor
    if warmup > 0 and samples <= warmup:
        return config.warmup_start + (peak - config.warmup_start) * samples / warmup
    if config.style == "constant":
        return peak
    if samples > config.decay_samples:
        return floor
    if config.style == "inverse-square-root":
        return max(floor, peak * math.sqrt(max(warmup, 1) / max(samples, 1)))
    if config.style == "WSD":
        start, decay = config.decay_samples - config.wsd_samples, _DECAYS[config.wsd_style]
    else:
        start, decay = warmup, _DECAYS[config.style]
    if samples <= start:
        return peak
    return floor + (peak - floor) * decay((samples - start) / (config.decay_samples - start))
