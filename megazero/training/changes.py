"""Names the settings in which a run departs from the checkpoint that it loads."""

from collections.abc import Iterator
from typing import Any

from megazero.config.data import DataConfig
from megazero.config.model import MODEL_SETTINGS, ModelConfig, may_change
from megazero.config.optimization import OptimizerConfig
from megazero.config.run import RunConfig, TrainingConfig
from megazero.config.setting import settings_of
from megazero.errors import UsageError
from megazero.training.job import Job
from megazero.training.progress import (
    SCHEDULE_LENGTHS,
    resumed_config,
    schedule_scale,
    stored_progress,
)
from megazero.training.run_metadata import RunMetadata, as_stored, completed

Ranges = list[range]


def _labels(config_type: type) -> dict[str, str]:
    settings = settings_of(config_type).items()
    return {field: setting.label for field, setting in settings if setting.resume != "unchecked"}


# Section -> field -> what a user knows it by. The layout is absent: it may change freely.
NAMES = {
    "model": _labels(ModelConfig),
    "learning_rate": {
        "peak": "--lr",
        "floor": "--min-lr",
        "style": "--lr-decay-style",
        "decay_samples": "the decay's length in samples (--lr-decay-iters, else --train-iters)",
        "warmup_samples": "the warm-up's length in samples (--lr-warmup-iters)",
        "warmup_start": "--lr-warmup-init",
        "wsd_samples": "the final decay's length in samples (--lr-wsd-decay-iters)",
        "wsd_style": "--lr-wsd-decay-style",
        "embedding_peak": "--decoupled-lr",
        "embedding_floor": "--decoupled-min-lr",
    },
    "optimizer": _labels(OptimizerConfig),
    "precision": {
        "dtype": "the precision (--bf16, --fp16)",
        "loss_scale": "the loss scaling (--loss-scale, --initial-loss-scale)",
        "fp8": "FP8 (--fp8-format, --fp8-recipe)",
        "bit_exact": "--bit-exact",
        "bit_exact_slices": "--bit-exact-slices",
    },
    "training": {"batch": "--global-batch-size", "iterations": "--train-iters"}
    | _labels(TrainingConfig),
    "data": {"seq_length": "--seq-length"} | _labels(DataConfig),
}
_OTHER_STATE = ("kind", "muon_skips_router")  # With these, parameters keep other state.
_DIGESTS = {
    "data": "the data (--data-path, its weights or --split) is not the checkpoint's",
    "tokenizer": "the tokenizer (--tokenizer-type and its files) is not the checkpoint's",
}


def name_changes(
    metadata: RunMetadata, record: dict[str, Any], source: str, *, weights_only: bool
) -> list[str]:
    """Notices of what may change. Raises for what may not."""
    config = metadata.job.config
    checkpointing, notices, refused = config.checkpoint, [], {}
    for section, field, change in _differences(metadata.job, record):
        remedy = None
        if section == "model":
            rule = MODEL_SETTINGS[field].resume
            free = rule == "free" or (weights_only and rule == "finetune")
            if field == "model_type":
                remedy = "Give the run's own ModelSpec with --model, or none for a built-in model."
            elif field.startswith("lora_") and not free:
                remedy = (
                    "Adapters go on only under their own --lora flags. To start afresh from these "
                    "weights, export them as a whole model, and give that to --init-from-hf."
                )
            elif not (free and may_change(field, config.model)):
                remedy = "The model must stay as it is: its flags are in settings.json there."
        elif weights_only:
            continue
        elif section == "learning_rate" and not checkpointing.override_schedule:
            remedy = "To follow the new schedule, add --override-opt_param-scheduler."
        elif section == "optimizer" and field in _OTHER_STATE and checkpointing.load_optimizer:
            remedy = "To start the new optimizer afresh, add --no-load-optim."
        if remedy:
            refused[change] = remedy
        else:
            notices.append(change)
    if refused:
        differences = "\n  ".join([f"the settings differ from those of {source}:", *refused])
        raise UsageError("\n".join([differences, *dict.fromkeys(refused.values())]))
    if not weights_only and (config.data.chats or record["config"]["data"].get("chats")):
        _require_same_epochs(metadata, record, source)
    compared = ["tokenizer"] if weights_only else _DIGESTS
    notices += [
        _DIGESTS[key] for key in compared if metadata.digests[key] != record["digests"][key]
    ]
    ours, theirs = _skips(config, record, after=0)
    if not weights_only and (late := _first_missing(ours, theirs)):
        notices.append(
            f"--iterations-to-skip {late} has no effect, as the checkpoint is past that "
            "iteration; go back with --ckpt-step"
        )
    return notices


def _require_same_epochs(metadata: RunMetadata, record: dict[str, Any], source: str) -> None:
    """With other samples, or in another order, an epoch would repeat some chats and miss others."""
    same = metadata.digests["training_data"] == record["digests"].get("training_data")
    if not same or metadata.job.config.training.seed != record["config"]["training"]["seed"]:
        raise UsageError(
            f"the run in {source} cannot go on with other chats, --chat-template, --split, "
            "--seq-length or --seed. To start a new one from its weights, add --finetune."
        )


def training_changes(metadata: RunMetadata, record: dict[str, Any], since: int) -> list[str]:
    """How this command would have trained otherwise than the checkpoint's, after iteration `since`.

    The run's length does not count. Nor does the batch size, which may follow the number of ranks,
    unless the run is finished.
    """
    config, stored = metadata.job.config, record["digests"]
    exempt = ("iterations",) if is_finished(record) else ("iterations", "batch")
    changes = [
        change for _, field, change in _differences(metadata.job, record) if field not in exempt
    ]
    data = "training_data" if "training_data" in stored else "data"
    for key, name in ((data, "data"), ("tokenizer", "tokenizer")):
        if metadata.digests[key] != stored[key]:
            changes.append(_DIGESTS[name])
    ours, theirs = _skips(config, record, after=since)
    if iteration := _first_missing(ours, theirs) or _first_missing(theirs, ours):
        changes.append(f"--iterations-to-skip differs at iteration {iteration}")
    return changes


def is_finished(record: dict[str, Any]) -> bool:
    return record["progress"]["iteration"] >= record["config"]["training"]["iterations"]


def _differences(job: Job, record: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    config = job.config
    ours = as_stored(resumed_config(config, stored_progress(record)))
    theirs = completed(record["config"], config)
    same_lengths = schedule_scale(config, theirs) is not None
    constant = ours["learning_rate"]["style"] == theirs["learning_rate"]["style"] == "constant"
    for section, names in NAMES.items():
        for field, name in names.items():
            now, before = ours[section][field], theirs[section][field]
            unchanged = field in SCHEDULE_LENGTHS and same_lengths
            unchanged |= field == "batch" and now["steps"] == before["steps"]
            # Left out, they are the checkpoint's. Without --bit-exact, that is the change to name.
            unchanged |= field == "bit_exact_slices" and None in (now, before)
            unchanged |= section == "model" and field in job.left_to_import
            if now == before or unchanged or (constant and field == "decay_samples"):
                continue
            if field == "iterations" and not config.training.budget.iterations:
                name = "the last iteration"
            yield section, field, f"{name} is {_shown(now)}; the checkpoint has {_shown(before)}"


def _skips(config: RunConfig, record: dict[str, Any], after: int) -> tuple[Ranges, Ranges]:
    """Ours and the checkpoint's, among the iterations from `after` up to the checkpoint."""
    stop = record["progress"]["iteration"] + 1
    theirs = record["config"]["training"].get("skipped_iterations", ())
    ours, theirs = (
        [range(max(first, after + 1), min(last + 1, stop)) for first, last in ranges]
        for ranges in (config.training.skipped_iterations, theirs)
    )
    return ours, theirs


def _first_missing(these: Ranges, those: Ranges) -> int | None:
    """The first iteration that `these` have and `those` lack."""
    edges = sorted({*(span.start for span in these), *(span.stop for span in those)})
    for edge in edges:
        if any(edge in span for span in these) and not any(edge in span for span in those):
            return edge
    return None


def _shown(value: Any) -> str:
    match value:
        case None | False:
            return "off"
        case True:
            return "on"
        case float():
            return f"{value:.12g}"
        case {"steps": [[_, size], *later]}:
            return f"{size}, growing to {later[-1][1]} at sample {later[-1][0]}" if later else size
        case list():
            return " ".join(map(str, value)) or "nothing"
        case dict():
            return f"({', '.join(f'{key} {_shown(inner)}' for key, inner in value.items())})"
    return str(value)
