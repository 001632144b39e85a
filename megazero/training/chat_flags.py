"""Resolves the flags of a run on chats, whose length and defaults depend on the data.

No default depends on the layout, so every layout trains alike.
"""

import math
from dataclasses import replace

from megazero.config.parse import ParsedRun, resolve_run
from megazero.config.resolve_data import reads_chats
from megazero.config.run import RunConfig
from megazero.config.settings import Settings

_EPOCHS = 3
_FULL_RATE, _LORA_RATE = 2e-5, 2e-4
_WARM_UP = 0.03  # Of the run.
_SHORTEST, _LONGEST = 128, 4096  # --seq-length.
_CHATS_PER_STEP, _FEWEST_STEPS = 128, 32  # A small dataset gets smaller steps, to have that many.
_HELD_OUT_PERCENT, _MOST_HELD_OUT = 2, 1000


def resolve_with_data(settings: Settings, world_size: int | None) -> ParsedRun:
    """`resolve_run`, for any kind of data. Chats are tokenised now, if they are not cached."""
    if not settings.attempt(reads_chats):
        return resolve_run(settings, world_size)
    # Megatron's --sft keeps Megatron's defaults, and gets ours only for what it would require.
    ours = bool(settings.attempt(lambda own: own["data"]))
    defaults: dict[str, object] = {
        "epochs": _EPOCHS,
        "lr": _LORA_RATE if settings.given("lora_rank") else _FULL_RATE,
        "micro_batch_size": 1,
        # Until the data is known: the shortest that every layout takes.
        "seq_length": settings.attempt(lambda own: own["tensor_model_parallel_size"]) or 1,
    }
    if ours:
        split = f"{100 - _HELD_OUT_PERCENT},{_HELD_OUT_PERCENT},0"
        defaults |= {"lr_decay_style": "cosine", "weight_decay": 0.0, "split": split}

    def resolve(epoch: int | None = None) -> ParsedRun:
        own = settings.with_defaults(defaults)
        own.epoch = epoch
        return resolve_run(own, world_size)

    config = resolve().config  # Wrong flags are refused before any data is read.
    from megazero.data.chat.dataset import ChatFiles

    files = ChatFiles(config.data, config.tokenizer, trains=not config.training.skip_train)
    fixed = (
        config.training.hf_source or settings.stored_model or settings["max_position_embeddings"]
    )
    longest = min(_LONGEST, config.model.max_positions if fixed else _LONGEST)
    defaults["seq_length"] = min(longest, 2 ** (max(files.longest, _SHORTEST) - 1).bit_length())
    if ours and files.train and files.train.count * _HELD_OUT_PERCENT > 100 * _MOST_HELD_OUT:
        defaults["split"] = f"{files.train.count - _MOST_HELD_OUT},{_MOST_HELD_OUT},0"
    if (train := files.packed(resolve().config.data).train) is None:
        return resolve()
    if ours:
        chats = min(_CHATS_PER_STEP, train.chats / _FEWEST_STEPS)
        samples = max(1.0, chats * len(train) / train.chats)
        defaults["global_batch_size"] = 2 ** round(math.log2(samples))
        defaults |= _by_length(resolve(len(train)).config)
    parsed = resolve(len(train))
    return replace(parsed, notices=(*parsed.notices, *_empty_rows(parsed.config)))


def _by_length(config: RunConfig) -> dict[str, object]:
    training, batch = config.training, config.training.batch
    defaults: dict[str, object] = {"log_interval": min(10, max(1, training.iterations // 20))}
    if training.iterations * _WARM_UP >= 1:  # A shorter one would only waste the first step.
        defaults["lr_warmup_fraction"] = _WARM_UP
    epoch = batch.iterations_to(batch.epoch or 0)
    if config.data.validates and training.eval_iterations and epoch < training.iterations:
        defaults["eval_interval"] = epoch
    return defaults


def _empty_rows(config: RunConfig) -> list[str]:
    batch, rows = (
        config.training.batch.final_size,
        config.layout.data * config.layout.micro_batch_size,
    )
    if not (empty := -batch % rows):
        return []
    return [
        f"--global-batch-size {batch} leaves {empty} of each step's {batch + empty} rows empty, "
        f"as the ranks take {rows} at a time; a multiple of {rows} wastes none"
    ]
