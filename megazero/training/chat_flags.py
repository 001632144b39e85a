"""Resolves the flags of a run on chats, whose length and defaults depend on the data.

No default depends on the layout, so every layout trains alike.
"""

import math
from dataclasses import replace

from megazero.config.fp8 import Fp8Config
from megazero.config.parse import ParsedRun, resolve_run
from megazero.config.resolve_data import reads_chats
from megazero.config.run import RunConfig
from megazero.config.settings import Settings
from megazero.data.chat.dataset import ChatFiles, PackedChats

Defaults = dict[str, object]

_EPOCHS = 3
_FULL_RATE, _LORA_RATE = 2e-5, 2e-4
_SHORTEST, _LONGEST = 128, 4096  # --seq-length.
_CHATS_PER_STEP, _FEWEST_STEPS = 128, 32  # A small dataset gets smaller steps, to have that many.
_HELD_OUT_PERCENT, _MOST_HELD_OUT = 2, 1000
_FINE_TUNING: Defaults = {
    "lr_decay_style": "cosine",
    "lr_warmup_fraction": 0.03,
    "weight_decay": 0.0,
    "split": f"{100 - _HELD_OUT_PERCENT},{_HELD_OUT_PERCENT},0",
    "initial_loss_scale": 2**16,  # Megatron's 2**32 would cost a short run its first 20 steps.
}


def resolve_with_data(settings: Settings, world_size: int | None) -> ParsedRun:
    """`resolve_run`, for any kind of data. Chats are tokenised now, if they are not cached.

    Each round of defaults needs what the flags resolve to under the round before.
    """
    if not settings.attempt(reads_chats):
        return resolve_run(settings, world_size)

    def resolve(defaults: Defaults, epoch: int | None = None) -> ParsedRun:
        own = settings.with_defaults(defaults)
        own.epoch = epoch
        return resolve_run(own, world_size)

    # Megatron's --sft keeps Megatron's defaults, and gets ours only for what it would require.
    ours = bool(settings.attempt(lambda own: own["data"]))
    defaults = _required(settings) | (_FINE_TUNING if ours else {})
    config = resolve(defaults).config  # Wrong flags are refused before any data is read.
    files = ChatFiles(config.data, config.tokenizer, trains=not config.training.skip_train)
    defaults |= {"seq_length": _length(files, settings, config)} | (_split(files) if ours else {})
    if (train := files.packed(resolve(defaults).config.data).train) is None:
        return resolve(defaults)
    if ours:
        defaults |= {"global_batch_size": _batch(train)}
        defaults |= _intervals(resolve(defaults, len(train)).config)
    parsed = resolve(defaults, len(train))
    return replace(parsed, notices=(*parsed.notices, *_empty_rows(parsed.config)))


def _required(settings: Settings) -> Defaults:
    return {
        "epochs": _EPOCHS,
        "lr": _LORA_RATE if settings.given("lora_rank") else _FULL_RATE,
        "micro_batch_size": 1,
        # Until the data is known: the shortest that every layout takes.
        "seq_length": settings.attempt(shortest_length) or 1,
    }


def shortest_length(settings: Settings) -> int:
    tensor, context = settings["tensor_model_parallel_size"], settings["context_parallel_size"]
    block = Fp8Config().block if settings["fp8_format"] else 1
    return math.lcm(tensor, block, settings["bit_exact_slices"] or 1) * (
        2 * context if context > 1 else 1
    )


def _length(files: ChatFiles, settings: Settings, config: RunConfig) -> int:
    length = min(_LONGEST, 2 ** (max(files.longest, _SHORTEST) - 1).bit_length())
    if config.precision.fp8:
        length += -length % shortest_length(settings)
    if config.training.hf_source or settings.stored_model or settings["max_position_embeddings"]:
        return min(length, config.model.max_positions)
    return length


def _split(files: ChatFiles) -> Defaults:
    count = files.train.count if files.train else 0
    if count * _HELD_OUT_PERCENT <= 100 * _MOST_HELD_OUT:
        return {}
    return {"split": f"{count - _MOST_HELD_OUT},{_MOST_HELD_OUT},0"}


def _batch(train: PackedChats) -> int:
    chats = min(_CHATS_PER_STEP, train.chats / _FEWEST_STEPS)
    return 2 ** round(math.log2(max(1.0, chats * len(train) / train.chats)))


def _intervals(config: RunConfig) -> Defaults:
    training, batch = config.training, config.training.batch
    defaults: Defaults = {"log_interval": min(10, max(1, training.iterations // 20))}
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
