"""From flags in iterations, samples or tokens to the run's batches, length and learning rate."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from megazero.config.duration import from_progress
from megazero.config.flag import dashed, spelled
from megazero.config.flags import WORKING
from megazero.config.optimization import BatchSchedule, LearningRateConfig
from megazero.config.resolve_data import reads_chats
from megazero.config.run import Budget, TrainingConfig
from megazero.config.settings import Settings
from megazero.config.values import COUNT, SIZE, decimal

_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_MAX_RAMP_STEPS = 100_000
_UNREAD_EPOCH = 2**30  # Flags are checked before the chats are read, with this for their size.
_UNITS: dict[str, Any] = {"iters": "iterations", "samples": "samples", "tokens": "tokens"}


def resolve_batch(settings: Settings, data_size: int) -> BatchSchedule:
    epoch = (settings.epoch or _UNREAD_EPOCH) if reads_chats(settings) else None
    return replace(_batch_sizes(settings, data_size), epoch=epoch)


def _batch_sizes(settings: Settings, data_size: int) -> BatchSchedule:
    settings.require("micro_batch_size", "seq_length")
    style = settings.one_of("rampup_batch_size", "step_batch_size_schedule")
    if style == "step_batch_size_schedule":
        return _stepped(settings)
    stages = settings["pipeline_model_parallel_size"]
    # An evaluation's result does not depend on its batch, so it takes one that fills the pipeline.
    micro_batches = 4 * stages - 3 if settings["skip_train"] else 1
    size = settings["global_batch_size"] or settings["micro_batch_size"] * data_size * micro_batches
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
    if count > _MAX_RAMP_STEPS:
        settings.fail(
            f"{flag} takes {count:,} increments to reach --global-batch-size {final}, and the "
            f"limit is {_MAX_RAMP_STEPS:,}; use a larger increment"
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


def resolve_budget(settings: Settings) -> Budget:
    """--train-tokens and --epochs may stand alone, or cut another length short."""
    if settings["epochs"] and not reads_chats(settings):
        settings.fail("--epochs counts passes over chats (--data); use --train-tokens")
    cuts = settings["train_tokens"], settings["epochs"]
    if not (settings.one_of("train_iters", "train_samples") or any(cuts)):
        settings.lack("--train-iters, --train-samples or --train-tokens is required")
    return Budget(settings["train_iters"], settings["train_samples"], *cuts)


def resolve_training(settings: Settings, batch: BatchSchedule, budget: Budget) -> TrainingConfig:
    training = settings.build(
        TrainingConfig,
        batch=batch,
        iterations=0,
        samples=0,
        init_from_hf=settings["init_from_hf"],
        hf_config=settings["hf_config"],
        budget=budget,
        batch_by_tokens=bool(settings["step_batch_size_schedule"]),
        skipped_iterations=_skipped_iterations(settings),
    )
    training = from_progress(training, settings["seq_length"], iteration=0, samples=0, tokens=0)
    if training.iterations == 0:
        settings.fail(
            f"--train-samples {budget.samples} is less than one batch of {batch.size_at(0)}"
        )
    if batch.epoch:  # For the learning rate, a short step counts as a full one.
        full = replace(batch, epoch=None)
        return replace(training, samples=full.samples_after(training.iterations))
    # What Megatron asks its dataset for.
    asked = budget.samples or (budget.iterations or 0) * batch.final_size
    return replace(training, samples=max(asked, batch.samples_after(training.iterations)))


def _skipped_iterations(settings: Settings) -> tuple[tuple[int, int], ...]:
    ranges = set()
    for word in re.findall(r"[^\s,'\"\[\]]+", " ".join(settings["iterations_to_skip"] or ())):
        try:
            first, last = map(SIZE.read, word.split("-") if "-" in word else (word, word))
        except ValueError:
            first, last = 1, 0
        if first > last:
            settings.fail(
                "--iterations-to-skip takes iterations, counted from 1, and ranges such as "
                f"1200-1250, not {word[:40]!r}"
            )
        ranges.add((first, last))
    return tuple(sorted(ranges))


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
    asked = None if training.batch.epoch else settings["train_samples"]
    decay = stated or float(asked or training.samples)
    warmup = samples_of(
        "lr_warmup_iters",
        "lr_warmup_samples",
        "lr_warmup_fraction",
        "lr_warmup_tokens",
        whole=decay,
    )
    if (
        training.batch.epoch
        and settings["lr_warmup_fraction"]
        and warmup < training.batch.final_size
    ):
        warmup = 0.0  # In a short run on chats, it would do nothing but waste the first step.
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
    lengths = (f"{length}_{unit}" for length in ("lr_decay", "train") for unit in _UNITS)
    unit = _UNITS[next((name for name in lengths if settings[name]), "samples").rpartition("_")[2]]
    kinds = ["lr_decay", "lr_warmup", "lr_wsd_decay"]
    if not stated and (rates.style != "constant" or settings["lr_warmup_fraction"]):
        kinds.append("train")
    names = [f"{kind}_{ending}" for kind in kinds for ending in (*_UNITS, "fraction")]
    names += ["epochs"] * ("train" in kinds)
    flags = " ".join(spelled((n, settings[n])) for n in names if n in WORKING and settings[n])
    return replace(
        rates, decay_samples=decay, warmup_samples=warmup, wsd_samples=wsd, unit=unit, stated=flags
    )
