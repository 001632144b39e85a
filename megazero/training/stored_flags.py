"""The flags of an evaluation or a replay. Those that a command leaves out are the checkpoint's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megazero.checkpoint import series
from megazero.checkpoint.reader import Checkpoint
from megazero.config import flags as groups
from megazero.config.flag import dashed
from megazero.config.parse import ParsedRun, gather_settings
from megazero.config.resolve_checkpoint import resolve_checkpoint
from megazero.config.run import CheckpointConfig, LoggingConfig
from megazero.config.settings import Settings
from megazero.config.values import refusal
from megazero.errors import UsageError
from megazero.training.base_model import stored_base
from megazero.training.chat_flags import resolve_with_data
from megazero.training.run_metadata import (
    stored_model,
    stored_record,
    stored_settings,
    stored_tokenizer_config,
)
from megazero.training.starting import refuse_missing, requested

_DATASETS = ("mock_data", "data_path", "train_data_path", "valid_data_path", "test_data_path")
_CHATS = ("data", "sft", "skip_bad_lines")
_TOKENIZER = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file")
_TOKENIZER_TYPES = {
    "gpt2-bpe": "GPT2BPETokenizer",
    "sentencepiece": "SentencePieceTokenizer",
    "huggingface": "HuggingFaceTokenizer",
    "null": "NullTokenizer",
}
# What decides the loss, beside the model. The layout, logs, folders and code are never taken over.
_INHERITED = (
    *("seq_length", "micro_batch_size", "bf16", "fp16"),
    *("split", "eod_mask_loss", "reset_position_ids", "reset_attention_mask"),
)
_UNUSED = {"lr": 0, "train_iters": 1, "micro_batch_size": 1}  # Required of every run.
# What decides a step, beside the model and all that an evaluation takes over.
_STEP_GROUPS = (groups.DURATION, groups.OPTIMIZER, groups.LEARNING_RATE, groups.PRECISION)
_REPLAYED = (
    *(flag.name for group in _STEP_GROUPS for flag in group.flags),
    *("seed", "epochs", "data_cache_path", "kernel_backend"),
)


def resolve_evaluation(argv: Sequence[str], given: Settings, world_size: int | None) -> ParsedRun:
    """`given` holds `argv`'s flags alone."""
    checkpoint = _find(given, or_imported=True)
    defaults = _UNUSED | (_flags_of(checkpoint, given) if checkpoint else {})
    settings = gather_settings(argv, defaults, given.objects)
    settings.stored_model = stored_model(checkpoint) if checkpoint else None
    parsed = resolve_with_data(settings, world_size)
    config, notices = parsed.config, parsed.notices
    if config.checkpoint.save:
        notices += ("--save has no effect on an evaluation",)
    config = replace(config, checkpoint=replace(config.checkpoint, save=None))
    return replace(parsed, config=config, notices=notices)


def resolve_replay(argv: Sequence[str], given: Settings, world_size: int | None) -> ParsedRun:
    """A plain resume that writes nothing, whatever the run's own command line asks for."""
    checkpoint = _find(given, or_imported=False)
    if others := [name for name in ("finetune", "skip_train", "dry_run") if given[name]]:
        raise UsageError(f"a replay trains on from a checkpoint; leave out {dashed(others[0])}")
    assert checkpoint is not None
    stored = stored_settings(checkpoint)
    defaults = _flags_of(checkpoint, given) | {n: stored[n] for n in _REPLAYED if n in stored}
    defaults |= {"micro_batch_size": 1, "eval_iters": 0}
    settings = gather_settings(argv, defaults, given.objects)
    if not settings["bit_exact"]:
        raise UsageError(
            f"{checkpoint.folder} was trained without --bit-exact. If the run went on from it with "
            "that flag, give it and --bit-exact-slices here too"
        )
    settings.stored_model = stored_model(checkpoint)
    parsed = resolve_with_data(settings, world_size)
    asked = parsed.config.checkpoint
    resume = CheckpointConfig(
        load=str(checkpoint.folder),
        load_optimizer=asked.load_optimizer,
        override_schedule=asked.override_schedule,
        exit_interval=asked.exit_interval,
    )
    return replace(
        parsed, config=replace(parsed.config, checkpoint=resume, logging=LoggingConfig())
    )


def _find(given: Settings, *, or_imported: bool) -> Checkpoint | None:
    """None for a Hugging Face model."""
    checkpointing = given.attempt(resolve_checkpoint)
    if checkpointing is None or given.problems:
        raise refusal(given.problems)
    request = requested(checkpointing)
    if request and request.folders:
        return series.first_sound(request.folders, _with_sound_settings, [])
    if request:
        refuse_missing(checkpointing, request)
    if or_imported and given["init_from_hf"]:
        return None
    lack = f"--load {request.path} holds no checkpoint" if request else "--load is required"
    other = ", or --init-from-hf" if or_imported else ""
    raise UsageError(f"{lack}; give the folder that --save named{other}")


def _with_sound_settings(folder: Path) -> Checkpoint:
    checkpoint = Checkpoint(folder)
    stored_record(checkpoint)
    stored_settings(checkpoint)
    return checkpoint


def _flags_of(checkpoint: Checkpoint, given: Settings) -> dict[str, Any]:
    stored = stored_settings(checkpoint)
    has_data = any(map(given.given, (*_DATASETS, "dataset", "data"))) or "dataset" in given.objects
    if not has_data and stored_record(checkpoint)["config"]["data"].get("custom"):
        raise UsageError(f"{checkpoint.folder} was trained on a --dataset; give one here too")
    names: tuple[str, ...] = _INHERITED if has_data else (*_INHERITED, *_DATASETS)
    if not any(map(given.given, ("dataset", "mock_data"))) and not _names_tokens(given):
        names += _CHATS  # Data of the checkpoint's own kind.
    flags = {name: stored[name] for name in names if name in stored}
    if (base := stored_base(checkpoint)) and not given["init_from_hf"]:
        if not (base.revision or Path(base.name).is_dir()):
            raise UsageError(
                f"{checkpoint.folder} holds adapters, and their base is no longer at {base.name}; "
                "give its place with --init-from-hf"
            )
        flags["init_from_hf"] = base.name
    if not any(map(given.given, _TOKENIZER)):  # Its own copy: the original may have moved.
        own = stored_tokenizer_config(checkpoint)
        files = _TOKENIZER_TYPES[own.kind], own.model, own.vocab_file, own.merge_file
        flags |= {name: value for name, value in zip(_TOKENIZER, files, strict=True) if value}
    return flags


def _names_tokens(given: Settings) -> bool:
    """Whether a data path is a .bin/.idx dataset."""
    paths = (path for name in _DATASETS[1:] for path in given[name] or ())
    return "dataset" in given.objects or any(Path(f"{path}.idx").exists() for path in paths)
