"""How far a run has come, and what that means for its length and its learning rate."""

import math
from dataclasses import dataclass, replace
from typing import Any

from megazero.config.duration import from_progress
from megazero.config.run import RunConfig

SCHEDULE_LENGTHS = ("decay_samples", "warmup_samples", "wsd_samples")


@dataclass
class Progress:
    """The run's counters. Those named "trained" leave out the steps that were skipped."""

    iteration: int = 0
    consumed_samples: int = 0
    consumed_tokens: int = 0
    trained_samples: int = 0
    trained_tokens: int = 0
    trained_batches: float = 0.0  # While the batch grows, a step counts as part of one.
    schedule_samples: float = 0.0  # The learning rate's clock. See `resumed_progress`.
    validation_samples: int = 0
    run_id: str = ""  # The same on all ranks, and after every resume.
    bad_steps: int = 0  # Skipped in a row, for a reason that no loss scale can mend.

    def advance(self, config: RunConfig, *, trained: bool) -> int:
        """Count one iteration. Returns its batch size."""
        batch, seq_length = config.training.batch, config.data.seq_length
        size, full = batch.size_at(self.consumed_samples), batch.full_size_at(self.consumed_samples)
        self.iteration += 1
        self.consumed_samples += size
        self.consumed_tokens += size * seq_length
        if trained:
            self.trained_samples += size
            self.trained_tokens += size * seq_length
            self.trained_batches += full / batch.final_size
            self.schedule_samples += full  # An epoch's short last step counts in full.
        return size


def stored_progress(record: dict[str, Any]) -> Progress:
    """An older checkpoint counts only samples. Its settings give the other counters."""
    stored, config = record["progress"], record["config"]
    seq_length, trained = config["data"]["seq_length"], stored["trained_samples"]
    derived = {
        "consumed_tokens": stored["consumed_samples"] * seq_length,
        "trained_tokens": trained * seq_length,
        "trained_batches": trained / _final_batch(config),
        "schedule_samples": trained,
    }
    return Progress(**derived | stored)


def resumed_config(config: RunConfig, progress: Progress) -> RunConfig:
    """With the last iteration that what is left of the budget gives."""
    training = from_progress(
        config.training,
        config.data.seq_length,
        iteration=progress.iteration,
        samples=progress.consumed_samples,
        tokens=progress.consumed_tokens,
    )
    return replace(config, training=training)


def resumed_progress(config: RunConfig, record: dict[str, Any]) -> Progress:
    """The checkpoint's, with the learning rate's clock set for the schedule in `config`.

    The same schedule goes on from the same rate. A new one is entered at the iterations, samples
    or tokens trained so far, whichever its decay was given in.
    """
    progress = stored_progress(record)
    ours, theirs = config.learning_rate, record["config"]["learning_rate"]
    if (scale := schedule_scale(config, record["config"])) and ours.style == theirs["style"]:
        clock, warmup = progress.schedule_samples, theirs["warmup_samples"]
        if clock < warmup:  # The warm-up may be in another unit than the decay.
            return replace(progress, schedule_samples=clock * (ours.warmup_samples / warmup))
        return replace(progress, schedule_samples=max(clock * scale, ours.warmup_samples))
    clocks = {
        "iterations": round(progress.trained_batches * config.training.batch.final_size),
        "samples": progress.trained_samples,
        "tokens": progress.trained_tokens / config.data.seq_length,
    }
    return replace(progress, schedule_samples=clocks[config.learning_rate.unit])


def schedule_scale(config: RunConfig, stored: dict[str, Any]) -> float | None:
    """The factor that turns the `stored` schedule's lengths into ours, or None if they differ.

    Lengths are kept in samples. So those that were given in iterations grow with the batch, and
    those in tokens shrink as sequences get longer, though the user has changed none of them.
    """
    ours, theirs = config.learning_rate, stored["learning_rate"]
    batch, seq_length = config.training.batch.final_size, config.data.seq_length
    resized = (batch, seq_length) != (_final_batch(stored), stored["data"]["seq_length"])
    factor = {
        "iterations": batch / _final_batch(stored),
        "samples": 1.0,
        "tokens": stored["data"]["seq_length"] / seq_length,
    }[ours.unit]
    # --train-tokens is rounded up to whole batches, and is the decay's default length.
    slack = max(batch, _final_batch(stored) * factor) if ours.unit == "tokens" and resized else 0
    constant = ours.style == theirs["style"] == "constant"
    names = [name for name in SCHEDULE_LENGTHS if not (constant and name == "decay_samples")]
    for scale, tolerance in ((1.0, 0), (factor, slack)):
        if all(math.isclose(getattr(ours, n), theirs[n] * scale, abs_tol=tolerance) for n in names):
            return scale
    # Lengths in several units have no one factor, so their flags decide.
    return factor if theirs.get("stated") == ours.stated else None


def _final_batch(stored: dict[str, Any]) -> int:
    return stored["training"]["batch"]["steps"][-1][1]
