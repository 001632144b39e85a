"""Names the settings in which a run departs from the checkpoint that it loads."""

from collections.abc import Iterator
from typing import Any

from megazero.errors import UsageError
from megazero.training.run_metadata import RunMetadata

# Section -> field -> what a user knows it by. The layout is absent: it may change freely.
NAMES = {
    "model": {
        "num_layers": "--num-layers",
        "hidden_size": "--hidden-size",
        "ffn_hidden_size": "--ffn-hidden-size",
        "num_heads": "--num-attention-heads",
        "num_kv_heads": "--num-query-groups",
        "head_size": "--kv-channels",
        "max_positions": "--max-position-embeddings",
        "vocab_size": "--vocab-size",
        "positions": "--position-embedding-type",
        "rotary_base": "--rotary-base",
        "rotary_percent": "--rotary-percent",
        "rotary_interleaved": "--rotary-interleaved",
        "rope_scaling": "--use-rope-scaling",
        "norm": "--normalization",
        "norm_epsilon": "--norm-epsilon",
        "zero_centered_gain": "--apply-layernorm-1p",
        "qk_norm": "--qk-layernorm",
        "activation": "the activation (--swiglu, --no-bias-gelu-fusion)",
        "linear_bias": "the use of biases (--disable-bias-linear)",
        "qkv_bias": "the use of attention's input biases (--add-qkv-bias)",
        "tied_embeddings": "the embeddings' tie (--untie-embeddings-and-output-weights)",
        "attention_dropout": "--attention-dropout",
        "hidden_dropout": "--hidden-dropout",
    },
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
    "optimizer": {
        "kind": "--optimizer",
        "weight_decay": "--weight-decay",
        "beta1": "--adam-beta1",
        "beta2": "--adam-beta2",
        "epsilon": "--adam-eps",
        "momentum": "--sgd-momentum",
        "clip_norm": "--clip-grad",
    },
    "precision": {
        "dtype": "the precision (--bf16, --fp16)",
        "loss_scale": "the loss scaling (--loss-scale, --initial-loss-scale)",
    },
    "training": {"batch": "--global-batch-size", "iterations": "--train-iters", "seed": "--seed"},
    "data": {
        "seq_length": "--seq-length",
        "eod_mask_loss": "--eod-mask-loss",
        "reset_position_ids": "--reset-position-ids",
        "reset_attention_mask": "--reset-attention-mask",
    },
}
_DIGESTS = {
    "data": "the data (--data-path, its weights or --split) is not the checkpoint's",
    "order": (
        "the sample order, which follows from the data, --seed, --seq-length and the run's length, "
        "is not the checkpoint's: some samples will be seen again, and others never"
    ),
    "tokenizer": "the tokenizer (--tokenizer-type and its files) is not the checkpoint's",
}
# Long-context fine-tuning changes these on purpose; the weights keep their shapes and meanings.
_TUNABLE = ("rotary_base", "rope_scaling", "norm_epsilon")


def name_changes(record: RunMetadata, stored: dict[str, Any], source: str) -> list[str]:
    """Notices of what may change. Raises for what may not."""
    checkpointing, ours = record.job.config.checkpoint, record.config()
    notices, refused = [], {}
    for section, field, change in _differences(ours, record.completed(stored["config"])):
        remedy = None
        if section == "model":
            free = field.endswith("dropout") or (checkpointing.finetune and field in _TUNABLE)
            if not (free or (field == "max_positions" and ours["model"]["positions"] != "learned")):
                remedy = "The model must stay as it is: its flags are in settings.json there."
        elif checkpointing.finetune:
            continue
        elif section == "learning_rate" and not checkpointing.override_schedule:
            remedy = "To follow the new schedule, add --override-opt_param-scheduler."
        elif (section, field) == ("optimizer", "kind") and checkpointing.load_optimizer:
            remedy = "To start the new optimizer afresh, add --no-load-optim."
        if remedy:
            refused[change] = remedy
        else:
            notices.append(change)
    if refused:
        differences = "\n  ".join([f"the settings differ from those of {source}:", *refused])
        raise UsageError("\n".join([differences, *dict.fromkeys(refused.values())]))
    digests = record.digests(stored["progress"]["consumed_samples"])
    compared = ["tokenizer"] if checkpointing.finetune else _DIGESTS
    return notices + [_DIGESTS[key] for key in compared if digests[key] != stored["digests"][key]]


def _differences(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    constant = ours["learning_rate"]["style"] == theirs["learning_rate"]["style"] == "constant"
    for section, names in NAMES.items():
        for field, name in names.items():
            now, before = ours[section][field], theirs[section][field]
            if now != before and not (constant and field == "decay_samples"):
                yield (
                    section,
                    field,
                    f"{name} is {_shown(now)}; the checkpoint has {_shown(before)}",
                )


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
        case dict():
            return f"({', '.join(f'{key} {_shown(inner)}' for key, inner in value.items())})"
    return str(value)
