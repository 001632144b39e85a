"""DeepSpeed's JSON, read into the settings of an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Literal

from megazero.config.deepspeed.keys import GATHER_ON_SAVE, ZERO, Stated, read_keys
from megazero.config.layout import ZeroConfig
from megazero.config.optimization import LossScaleConfig, PrecisionConfig
from megazero.config.validation import divisors
from megazero.config.values import listing, refusal, suggestion
from megazero.errors import UsageError

TOTAL, MICRO, STEPS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_OPTIMIZER_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "Adam": _ADAM | {"adam_w_mode": True},
    "AdamW": _ADAM | {"adam_w_mode": True},
    "SGD": {"lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False},
    "Muon": dict.fromkeys(("lr", "muon_lr", "adam_lr", "ns_method"))
    | {"momentum": 0.95, "weight_decay": 0.0, "betas": (0.9, 0.95), "eps": 1e-10},
    "Adagrad": {
        "lr": 1e-2,
        "lr_decay": 0.0,
        "weight_decay": 0.0,
        "initial_accumulator_value": 0.0,
        "eps": 1e-10,
    },
}
_WARMUP = ("warmup_num_steps", "warmup_type", "last_batch_iteration")
_WARMUP_TYPES = ("log", "linear")
_SCHEDULER_KEYS = {
    "WarmupLR": (*_WARMUP, "warmup_min_lr", "warmup_max_lr"),
    "WarmupDecayLR": (*_WARMUP, "warmup_min_lr", "warmup_max_lr", "total_num_steps"),
    "WarmupCosineLR": (*_WARMUP, "warmup_min_ratio", "cos_min_ratio", "total_num_steps"),
}


@dataclass(frozen=True)
class EngineOptimizer:
    """`getattr(torch.optim, kind)(parameters, **params)`, with DeepSpeed's defaults filled in.

    DeepSpeed's "Adam" arrives as AdamW unless its adam_w_mode is false. Its Muon is ours.
    """

    kind: Literal["Adam", "AdamW", "SGD", "Adagrad", "Muon"]
    params: Mapping[str, Any] = field(hash=False)


@dataclass(frozen=True)
class EngineScheduler:
    kind: Literal["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
    warmup_num_steps: int = 1000  # At least 2.
    warmup_type: Literal["log", "linear"] = "log"
    total_num_steps: int | None = None  # None only for WarmupLR.
    warmup_min_lr: float | tuple[float, ...] = 0.0  # A tuple has one for each parameter group.
    warmup_max_lr: float | tuple[float, ...] | None = None  # None: the optimizer's rate.
    warmup_min_ratio: float = 0.0  # The ratios are WarmupCosineLR's, on the optimizer's rate.
    cos_min_ratio: float = 1e-4
    last_batch_iteration: int = -1


@dataclass(frozen=True)
class EngineConfig:
    micro_batch_size: int
    accumulation_steps: int = 1
    clip_norm: float = 1.0  # 0 turns clipping off.
    zero: ZeroConfig = field(default_factory=ZeroConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    auto_cast: bool = False  # Cast floating-point inputs to fp16.
    torch_autocast: str | None = None  # The type that forward runs in, or "default": PyTorch's.
    bucket_size: int = 500_000_000  # Elements.
    persistence_threshold: int = 100_000  # Smaller parameters stay whole at stage 3.
    gather_on_save: bool = False  # Whether Trainer and accelerate save whole weights at stage 3.
    drop_last: bool = False
    steps_per_print: int | None = None
    optimizer: EngineOptimizer | None = None
    scheduler: EngineScheduler | None = None
    notices: tuple[str, ...] = ()
    document: Mapping[str, Any] = field(default_factory=dict, compare=False)  # As it was given.


def read_deepspeed(
    config: Mapping[str, Any] | str | PathLike[str], *, data_size: int
) -> EngineConfig:
    """Raises one UsageError with every wrong key, or else with every contradiction."""
    stated = read_keys(config)
    values = stated.values
    readers = {
        "batch": lambda: batch_sizes(stated, data_size),
        "zero": lambda: _zero(stated, data_size),
        "precision": lambda: read_precision(stated),
        "optimizer": lambda: read_optimizer(stated),
        "scheduler": lambda: read_scheduler(stated),
    }
    parts: dict[str, Any] = {}
    problems = []
    for name, read in readers.items():
        try:
            parts[name] = read()
        except UsageError as error:
            problems.append(str(error))
    if problems:
        raise refusal(problems)
    micro, steps = parts.pop("batch")
    autocast = values.get("torch_autocast.dtype", "default")
    engine = EngineConfig(
        micro_batch_size=micro,
        accumulation_steps=steps,
        clip_norm=values.get("gradient_clipping", EngineConfig.clip_norm),
        auto_cast=values.get("fp16.enabled", False) and values.get("fp16.auto_cast", False),
        torch_autocast=autocast if values.get("torch_autocast.enabled") else None,
        bucket_size=values.get(ZERO + "reduce_bucket_size", EngineConfig.bucket_size),
        persistence_threshold=values.get(
            ZERO + "stage3_param_persistence_threshold", EngineConfig.persistence_threshold
        ),
        steps_per_print=values.get("steps_per_print"),
        gather_on_save=any(map(values.get, GATHER_ON_SAVE)),
        drop_last=values.get("dataloader_drop_last", False),
        document=stated.document,
        **parts,
    )
    return replace(engine, notices=(*stated.notices, *_automatic_notice(stated, engine)))


def _automatic_notice(stated: Stated, config: EngineConfig) -> list[str]:
    """Trainer and accelerate fill in "auto". In any other script the defaults may surprise."""
    if not (keys := sorted(stated.automatic - {TOTAL, MICRO, STEPS})):
        return []
    taken: dict[str, object] = {
        "gradient_clipping": config.clip_norm,
        ZERO + "stage": config.zero.stage,
        ZERO + "reduce_bucket_size": config.bucket_size,
        ZERO + "stage3_param_persistence_threshold": config.persistence_threshold,
        **dict.fromkeys(GATHER_ON_SAVE, "false"),
        **dict.fromkeys(
            ("fp16.enabled", "bf16.enabled"), f"false (the precision is {config.precision.dtype})"
        ),
    }
    if config.optimizer:
        taken |= {f"optimizer.params.{k}": v for k, v in config.optimizer.params.items()}
    if config.scheduler:
        taken |= {f"scheduler.params.{k}": v for k, v in vars(config.scheduler).items()}
        if config.scheduler.warmup_max_lr is None:
            taken["scheduler.params.warmup_max_lr"] = "the optimizer's lr"
    shown = listing((f"{key} = {taken[key]}" if key in taken else key for key in keys), "and")
    return [f'{stated.origin}: "auto" or null means the default: {shown}']


def batch_sizes(stated: Stated, data_size: int) -> tuple[int, int]:
    """The micro-batch size and the accumulation steps, from any two sides of the triangle."""
    total, micro, steps = map(stated.values.get, (TOTAL, MICRO, STEPS))
    if not total and not micro:
        automatic = ', and nothing can fill in "auto"' if {TOTAL, MICRO} & stated.automatic else ""
        raise UsageError(f"{stated.origin}: {TOTAL} or {MICRO} needs a number{automatic}")
    if not total:
        return micro or 1, steps or 1
    factors = {MICRO: micro, STEPS: steps, "data-parallel size": data_size}
    product = (micro or 1) * (steps or 1) * data_size
    if total != product if micro and steps else total % product:
        relation = "equal to" if micro and steps else "divisible by"
        shown = " x ".join(f"{name} {value}" for name, value in factors.items() if value)
        raise UsageError(
            f"{stated.origin}: {TOTAL} {total} is not {relation} {shown} = {product}; "
            f"use {product if micro and steps else -(-total // product) * product}"
        )
    micro = micro or total // product
    return micro, total // (micro * data_size)


def zero_settings(stated: Stated, stage: int) -> dict[str, Any]:
    """The fields of ZeroConfig that the configuration states, and that apply at `stage`."""
    values = {key.removeprefix(ZERO): value for key, value in stated.values.items()}
    fields = {"stage": values.get("stage"), "overlap": values.get("overlap_comm")}

    def offloaded(key: str, older_key: str) -> bool | None:
        device = values.get(f"{key}.device")
        return values.get(older_key) if device is None else device == "cpu"

    for name, value, least_stage in (
        ("offload_optimizer", offloaded("offload_optimizer", "cpu_offload"), 1),
        ("offload_param", offloaded("offload_param", "cpu_offload_param"), 3),
        ("shard_size", max(values.get("mics_shard_size", 0), 0) or None, 1),
    ):
        if stage >= least_stage:
            fields[name] = value
        elif value:  # DeepSpeed ignores it too, and files shared between stages rely on that.
            stated.notices.append(f"{stated.origin}: {name} has no effect at stage {stage}")
    return {name: value for name, value in fields.items() if value is not None}


def _zero(stated: Stated, data_size: int) -> ZeroConfig:
    zero = ZeroConfig(**zero_settings(stated, stated.values.get(ZERO + "stage", 0)))
    if zero.shard_size and data_size % zero.shard_size:
        raise UsageError(
            f"{stated.origin}: {ZERO}mics_shard_size {zero.shard_size} does not divide the "
            f"data-parallel size {data_size}; use {listing(divisors(data_size), 'or')}"
        )
    return zero


def read_precision(stated: Stated) -> PrecisionConfig:
    get = stated.values.get
    if get("fp16.enabled") and get("bf16.enabled"):
        raise UsageError(f"{stated.origin}: fp16 and bf16 are both enabled; keep one")
    if not get("fp16.enabled"):
        return PrecisionConfig("bfloat16" if get("bf16.enabled") else "float32")
    if get("fp16.loss_scale"):
        fixed = LossScaleConfig(stated.values["fp16.loss_scale"], dynamic=False)
        return PrecisionConfig("float16", fixed)
    scale = LossScaleConfig(
        initial=2.0 ** get("fp16.initial_scale_power", 16),
        # Some files say 0 for "no floor"; this is the smallest normal fp32.
        minimum=get("fp16.min_loss_scale", 1.0) or 2.0**-126,
        window=get("fp16.loss_scale_window", 1000),
        hysteresis=get("fp16.hysteresis", 2),
        consecutive_hysteresis=get("fp16.consecutive_hysteresis", False),
    )
    return PrecisionConfig("float16", scale)


def _section(stated: Stated, name: str, keys: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A section's type and its params, which must be among the `keys` of that type."""
    prefix = f"{name}.params."
    params = {k.removeprefix(prefix): v for k, v in stated.values.items() if k.startswith(prefix)}
    kind: Any = stated.values.get(f"{name}.type")
    if kind is None and (params or f"{name}.type" in stated.automatic):
        raise UsageError(f"{stated.origin}: {name}.type must be {listing(keys, 'or')}")
    if foreign := [key for key in params if key not in keys[kind]]:
        raise UsageError(
            f"{stated.origin}: {kind} has no {listing(foreign, 'or')}; "
            f"its params are {listing(keys[kind], 'and')}"
        )
    return kind, params


def read_optimizer(stated: Stated) -> EngineOptimizer | None:
    kind, params = _section(stated, "optimizer", _OPTIMIZER_DEFAULTS)
    if kind is None:
        return None
    params = {**_OPTIMIZER_DEFAULTS[kind], **params}
    if params.pop("adam_w_mode", False):
        kind = "AdamW"
    if params.get("nesterov") and (not params["momentum"] or params["dampening"]):
        raise UsageError(f"{stated.origin}: nesterov needs a momentum above 0 and no dampening")
    return EngineOptimizer(kind, params)


def read_scheduler(stated: Stated) -> EngineScheduler | None:
    kind, params = _section(stated, "scheduler", _SCHEDULER_KEYS)
    if kind is None:
        return None
    if kind != "WarmupLR" and "total_num_steps" not in params:
        automatic = "scheduler.params.total_num_steps" in stated.automatic
        raise UsageError(
            f"{stated.origin}: {kind} needs a number for scheduler.params.total_num_steps"
            + (', and nothing can fill in "auto"' if automatic else "")
        )
    # Where the key is "auto", transformers fills in the optimizer's rate.
    if kind == "WarmupDecayLR" and "scheduler.params.warmup_max_lr" not in stated.automatic:
        params.setdefault("warmup_max_lr", 1e-3)
    if (shape := params.get("warmup_type", "log").lower()) not in _WARMUP_TYPES:
        problem = f"{stated.origin}: scheduler.params.warmup_type {shape} is not log or linear"
        if likeliest := suggestion(shape, _WARMUP_TYPES):
            raise UsageError(problem + likeliest)
        stated.notices.append(f"{problem}, so the warm-up is log, as under DeepSpeed")
    params["warmup_type"] = "linear" if shape == "linear" else "log"
    params["warmup_num_steps"] = max(2, params.get("warmup_num_steps", 1000))
    return EngineScheduler(kind, **params)
