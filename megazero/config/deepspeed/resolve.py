"""--deepspeed_config: a DeepSpeed file fills in the flags that nothing else sets."""

from typing import Any

from megazero.config.deepspeed.keys import GATHER_ON_SAVE, ZERO, Stated, read_keys
from megazero.config.deepspeed.parse import (
    MICRO,
    STEPS,
    TOTAL,
    batch_sizes,
    read_optimizer,
    read_precision,
    zero_settings,
)
from megazero.config.flag import spelled
from megazero.config.resolve_layout import resolve_data_size, resolve_world
from megazero.config.settings import Settings
from megazero.config.sources import Source
from megazero.errors import UsageError

_ZERO_FLAGS = {"stage": "zero_stage", "shard_size": "zero_shard_size"}
_ENGINE_ONLY = (
    "steps_per_print",
    "dataloader_drop_last",
    "fp16.auto_cast",
    *GATHER_ON_SAVE,
    ZERO + "reduce_bucket_size",
    ZERO + "stage3_param_persistence_threshold",
)


def apply_deepspeed(settings: Settings, launched: int) -> None:
    if not settings["deepspeed_config"]:
        return
    try:
        stated = read_keys(settings["deepspeed_config"])
        _fill(settings, stated, _zero_flags(settings, stated))
        data_size = resolve_data_size(settings, resolve_world(settings, launched))
        _fill(settings, stated, _batch_flags(settings, stated, data_size))
        _fill(settings, stated, _precision_flags(settings, stated))
        _fill(settings, stated, _optimizer_flags(stated))
        _fill(settings, stated, {"clip_grad": stated.values.get("gradient_clipping")})
    except UsageError as error:
        settings.overlay(Source(problems=[str(error)], unreadable=True))
        return
    if "scheduler.type" in stated.values:
        settings.problems.append(
            f"{stated.origin}: scheduler is not supported in pretraining; "
            "use --lr-decay-style and its flags"
        )
    if stated.values.get("torch_autocast.enabled"):
        settings.problems.append(
            f"{stated.origin}: torch_autocast is not supported in pretraining; use --bf16 or --fp16"
        )
    settings.notices += stated.notices
    settings.notices += [
        f"{stated.origin}: {key} has no effect in pretraining"
        for key in _ENGINE_ONLY
        if stated.values.get(key)
    ]


def _fill(settings: Settings, stated: Stated, flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        if value is None:
            continue
        if not settings.given(name):
            settings.settle({name: value})
        elif settings[name] != value:
            settings.notices.append(
                f"{spelled((name, settings[name]))} overrides {stated.origin}, "
                f"which gives {str(value).lower()}"
            )


def _zero_flags(settings: Settings, stated: Stated) -> dict[str, Any]:
    stage = settings["zero_stage"]
    if not settings.given("zero_stage"):
        stage = stated.values.get(ZERO + "stage", stage)
    return {_ZERO_FLAGS.get(key, key): value for key, value in zero_settings(stated, stage).items()}


def _batch_flags(settings: Settings, stated: Stated, data_size: int) -> dict[str, Any]:
    total, micro, steps = map(stated.values.get, (TOTAL, MICRO, STEPS))
    if total and steps:
        micro, _ = batch_sizes(stated, data_size)
    elif steps and (micro or settings["micro_batch_size"]):
        total = (micro or settings["micro_batch_size"]) * steps * data_size
    elif total and not micro and not settings["micro_batch_size"]:
        micro, _ = batch_sizes(stated, data_size)
    return {"global_batch_size": total, "micro_batch_size": micro}


def _precision_flags(settings: Settings, stated: Stated) -> dict[str, Any]:
    asked = settings.given("fp16") and settings["fp16"]
    if asked and "fp16.enabled" in stated.automatic:
        stated.values["fp16.enabled"] = True
    scale = read_precision(stated).loss_scale
    flags: dict[str, Any] = {
        name: stated.values[f"{name}.enabled"]
        for name in ("fp16", "bf16")
        if f"{name}.enabled" in stated.values
    }
    for chosen, other in (("fp16", "bf16"), ("bf16", "fp16")):
        if settings.given(chosen) and settings[chosen] and flags.pop(other, False):
            settings.notices.append(f"--{chosen} overrides {stated.origin}, which enables {other}")
    if scale is None:
        return flags
    if not scale.dynamic:
        return flags | {"loss_scale": scale.initial}
    return flags | {
        "initial_loss_scale": scale.initial,
        "min_loss_scale": scale.minimum,
        "loss_scale_window": scale.window,
        "hysteresis": scale.hysteresis,
        "consecutive_hysteresis": scale.consecutive_hysteresis,
    }


def _optimizer_flags(stated: Stated) -> dict[str, Any]:
    optimizer = read_optimizer(stated)
    if optimizer is None:
        return {}
    if optimizer.kind == "Muon":
        raise UsageError(
            f"{stated.origin}: pretraining's Muon has Megatron's settings; remove optimizer, and "
            "give --optimizer muon"
        )
    params = optimizer.params
    coupled = optimizer.kind == "Adam" and params["weight_decay"]
    unusual = ("dampening", "nesterov")
    if optimizer.kind == "Adagrad" or coupled or any(params.get(key) for key in unusual):
        raise UsageError(
            f"{stated.origin}: pretraining has AdamW and SGD with plain momentum, "
            f"not this {optimizer.kind}; change or remove optimizer"
        )
    flags: dict[str, Any] = {"weight_decay": params["weight_decay"]}
    if "optimizer.params.lr" in stated.values:
        flags["lr"] = params["lr"]
    if optimizer.kind == "SGD":
        flags |= {"optimizer": "sgd", "sgd_momentum": params["momentum"]}
    else:
        beta1, beta2 = params["betas"]
        flags |= {"optimizer": "adam", "adam_beta1": beta1, "adam_beta2": beta2}
        flags["adam_eps"] = params["eps"]
    return flags
