"""From flags in iterations, samples or tokens to the run's batches, length and learning rate."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from megazero.config.flag import dashed, spelled
from megazero.config.optimization import BatchSchedule, LearningRateConfig
from megazero.config.run import TrainingConfig
from megazero.config.settings import Settings
from megazero.config.values import COUNT, SIZE, decimal

_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def resolve_batch(settings: Settings, data_size: int) -> BatchSchedule:
    settings.require("micro_batch_size", "seq_length")
    style = settings.one_of("rampup_batch_size", "step_batch_size_schedule")
    if style == "step_batch_size_schedule":
        return _stepped(settings)
    size = settings["global_batch_size"] or settings["micro_batch_size"] * data_size
    settings.settle({"global_batch_size": size})
    return _ramped(settings, size) if style else BatchSchedule(((0, size),))


def _ramped(settings: Settings, final: int) -> BatchSchedule:
    flag = spelled(("rampup_batch_size", settings["rampup_batch_size"]))
    try:
        kinds = zip((SIZE, SIZE, COUNT), settings["rampup_batch_size"], strict=True)
        start, increment, samples = (kind.read(word) for kind, word in kinds)
    except ValueError:
        settings.fail(f"{flag} must be three whole numbers: start, increment and samples")
    count, rest = divmod(final - start, increment)
    if count < 0 or rest:
        settings.fail(
            f"{flag} never reaches --global-batch-size {final}: "
            "it must be the start plus a whole number of increments"
        )
    sizes = {0: start}
    for step in range(1, count + 1):
        threshold = -(-step * samples // count)
        # Megatron divides in floating point, which sometimes takes a step one sample later.
        threshold += bool(samples) and threshold / (samples / count) < step
        sizes[threshold] = start + step * increment
    return BatchSchedule(tuple(sizes.items()))


def _stepped(settings: Settings) -> BatchSchedule:
    flag = "--step-batch-size-schedule"
    steps = []
    for entry in re.findall(r"[^\s,'\"]+", " ".join(settings["step_batch_size_schedule"])):
        match = re.fullmatch(r"([\d.]+)([KMBT]?):(\d+)", entry.upper())
        try:
            tokens, suffix, size = match.groups() if match else ()
            steps.append((int(decimal(tokens) * _SUFFIXES[suffix]), SIZE.read(size)))
        except ValueError:
            settings.fail(f"{flag} takes entries such as 0:768 and 250B:1536, not {entry!r}")
    if not steps or steps[0][0] or any(a[0] >= b[0] for a, b in pairwise(steps)):
        settings.fail(f"{flag} needs thresholds that start at 0 and rise")
    if settings["global_batch_size"] not in (None, steps[-1][1]):
        settings.fail(
            f"--global-batch-size {settings['global_batch_size']} contradicts {flag}, "
            f"which ends at {steps[-1][1]}; leave it out"
        )
    sizes = {tokens // settings["seq_length"]: size for tokens, size in steps}
    return BatchSchedule(tuple(sizes.items()))


def resolve_unit(settings: Settings) -> str:
    """The flag that gives the run's length. --train-tokens may also cut another one short."""
    unit = settings.one_of("train_iters", "train_samples") or settings.one_of("train_tokens")
    return unit or settings.lack("--train-iters, --train-samples or --train-tokens is required")


def resolve_training(settings: Settings, batch: BatchSchedule, unit: str) -> TrainingConfig:
    iterations, samples = _length(settings, batch, unit)
    return TrainingConfig(
        batch=batch,
        iterations=iterations,
        samples=samples,
        seed=settings["seed"],
        eval_interval=settings["eval_interval"],
        eval_iterations=settings["eval_iters"],
        init_from_hf=settings["init_from_hf"],
        max_skipped_steps=settings["max_skipped_steps"],
        replica_check_interval=settings["replica_check_interval"],
    )


def _length(settings: Settings, batch: BatchSchedule, unit: str) -> tuple[int, int]:
    """The iterations, and the samples that Megatron asks its dataset for."""
    limits, samples = [], 0
    if unit == "train_iters":
        limits.append(settings[unit])
        samples = settings[unit] * batch.final_size
    elif unit == "train_samples":
        samples = settings[unit]
        # Megatron finishes the last batch under a step schedule, and otherwise drops it.
        finish = bool(settings["step_batch_size_schedule"])
        limits.append(_reaching(batch, samples) if finish else _reaching(batch, samples + 1) - 1)
    if settings["train_tokens"]:
        limits.append(_reaching(batch, -(-settings["train_tokens"] // settings["seq_length"])))
    if min(limits) == 0:
        settings.fail(f"--train-samples {samples} is less than one batch of {batch.size_at(0)}")
    return min(limits), max(samples, _consumed(batch, min(limits)))


def _phases(batch: BatchSchedule) -> Iterator[tuple[int, int, int]]:
    """The iteration and consumed samples at which each batch size starts, and that size."""
    iteration = consumed = 0
    for (_, size), (threshold, _) in pairwise(batch.steps):
        yield iteration, consumed, size
        count = max(0, -(-(threshold - consumed) // size))
        iteration, consumed = iteration + count, consumed + count * size
    yield iteration, consumed, batch.final_size


def _reaching(batch: BatchSchedule, samples: int) -> int:
    """The fewest iterations that consume at least `samples`."""
    iteration, consumed, size = [phase for phase in _phases(batch) if phase[1] <= samples][-1]
    return iteration - (consumed - samples) // size


def _consumed(batch: BatchSchedule, iterations: int) -> int:
    iteration, consumed, size = [phase for phase in _phases(batch) if phase[0] <= iterations][-1]
    return consumed + (iterations - iteration) * size


def resolve_rates(settings: Settings) -> LearningRateConfig:
    """The learning rate's heights, without its lengths."""
    settings.require("lr")
    if settings["decoupled_lr"] is not None and settings["decoupled_min_lr"] is None:
        settings.settle({"decoupled_min_lr": settings["min_lr"]})
    pairs = (("min_lr", "lr"), ("lr_warmup_init", "lr"), ("decoupled_min_lr", "decoupled_lr"))
    for low, high in pairs:
        if settings[high] is not None and settings[low] > settings[high]:
            above = f"{spelled((low, settings[low]))} is above {spelled((high, settings[high]))}"
            settings.problems.append(f"{above}; lower it")
    return LearningRateConfig(
        peak=settings["lr"],
        decay_samples=0.0,
        floor=settings["min_lr"],
        style=settings["lr_decay_style"],
        warmup_start=settings["lr_warmup_init"],
        wsd_style=settings["lr_wsd_decay_style"],
        embedding_peak=settings["decoupled_lr"],
        embedding_floor=settings["decoupled_min_lr"],
    )


def resolve_lengths(
    settings: Settings, rates: LearningRateConfig, training: TrainingConfig
) -> LearningRateConfig:
    def samples_of(*names: str, whole: float = 0.0) -> float:
        if names[-1].endswith("_tokens") and settings[names[-1]]:
            for other in names[:-1]:  # Megatron-DeepSpeed's scripts give both, and tokens win.
                settings.ignore(other, f"beside {dashed(names[-1])}")
        name = settings.one_of(*names)
        if name is None:
            return 0.0
        if name.endswith("_tokens"):
            return settings[name] / settings["seq_length"]
        unit = {"iters": training.batch.final_size, "samples": 1, "fraction": whole}
        return float(settings[name] * unit[name.rpartition("_")[2]])

    stated = samples_of("lr_decay_iters", "lr_decay_samples", "lr_decay_tokens")
    decay = stated or float(settings["train_samples"] or training.samples)
    warmup = samples_of(
        "lr_warmup_iters",
        "lr_warmup_samples",
        "lr_warmup_fraction",
        "lr_warmup_tokens",
        whole=decay,
    )
    wsd = samples_of("lr_wsd_decay_iters", "lr_wsd_decay_samples")
    if rates.style == "WSD" and not wsd:
        settings.lack("--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples")
    if warmup >= decay and not stated:
        settings.notices.append("the learning rate's warm-up lasts the whole run")
    elif warmup >= decay:
        settings.fail(
            f"the warm-up ({warmup:.12g} samples) must be shorter than the decay length "
            f"({decay:.12g} samples), which includes it"
        )
    return replace(rates, decay_samples=decay, warmup_samples=warmup, wsd_samples=wsd)
