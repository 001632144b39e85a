"""DeepSpeed's JSON keys, by dotted path: which work, which are hints and which are refused."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from os import PathLike
from typing import Any

from megazero.config.files import read_mapping
from megazero.config.limits import BATCH, DIVISOR, FACTOR, FIXED_SCALE
from megazero.config.values import (
    COUNT,
    FRACTION,
    MAX_PROBLEMS,
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    SIZE,
    SWITCH,
    Kind,
    choice,
    integer,
    refusal,
    suggestion,
)
from megazero.errors import UsageError

ZERO = "zero_optimization."


def _betas(raw: object) -> tuple[float, float]:
    first, second = raw if isinstance(raw, list | tuple) else ()
    return PROBABILITY.read(first), PROBABILITY.read(second)


def _under(section: str, **kinds: Kind) -> dict[str, Kind]:
    return {section + key: kind for key, kind in kinds.items()}


# Accelerate says "never" with infinity.
_INTERVAL = replace(SIZE, convert=lambda raw: None if raw == math.inf else SIZE.convert(raw))
_DEVICE = Kind("", "cpu or none (NVMe is not supported)", choice("cpu", "none").convert)
_DTYPE = choice("fp32", "fp16", "bf16", "bfp16")

_WORKING = {
    "train_batch_size": BATCH,
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_accumulation_steps": BATCH,
    "gradient_clipping": NON_NEGATIVE,
    "steps_per_print": _INTERVAL,
    "bf16.enabled": SWITCH,
    **_under(
        "fp16.",
        enabled=SWITCH,
        auto_cast=SWITCH,
        loss_scale=FIXED_SCALE,
        initial_scale_power=integer(0, 127),
        loss_scale_window=SIZE,
        hysteresis=COUNT,
        consecutive_hysteresis=SWITCH,
        min_loss_scale=NON_NEGATIVE,
    ),
    **_under(
        ZERO,
        stage=integer(0, 3),
        overlap_comm=SWITCH,
        reduce_bucket_size=SIZE,
        stage3_param_persistence_threshold=COUNT,
        mics_shard_size=integer(-1),
        cpu_offload=SWITCH,
        cpu_offload_param=SWITCH,
    ),
    ZERO + "offload_optimizer.device": _DEVICE,
    ZERO + "offload_param.device": _DEVICE,
    "optimizer.type": choice("Adam", "AdamW", "SGD", "Adagrad"),
    **_under(
        "optimizer.params.",
        lr=FACTOR,
        betas=Kind("", "two numbers from 0 to below 1", _betas),
        eps=DIVISOR,
        weight_decay=FACTOR,
        adam_w_mode=SWITCH,
        momentum=PROBABILITY,
        dampening=FRACTION,
        nesterov=SWITCH,
        lr_decay=NON_NEGATIVE,
        initial_accumulator_value=FACTOR,
    ),
    "scheduler.type": choice("WarmupLR", "WarmupDecayLR", "WarmupCosineLR"),
    **_under(
        "scheduler.params.",
        warmup_min_lr=FACTOR,
        warmup_max_lr=FACTOR,
        warmup_num_steps=COUNT,
        warmup_type=choice("log", "linear"),
        total_num_steps=SIZE,
        warmup_min_ratio=FRACTION,
        cos_min_ratio=FRACTION,
        last_batch_iteration=integer(-1),
    ),
}

_HINTS = {
    "megazero sizes and schedules its own collectives and buffers": {
        **_under("", sparse_gradients=SWITCH, disable_allgather=SWITCH),
        **_under(
            ZERO,
            allgather_bucket_size=NON_NEGATIVE,
            allgather_partitions=SWITCH,
            contiguous_gradients=SWITCH,
            reduce_scatter=SWITCH,
            round_robin_gradients=SWITCH,
            use_multi_rank_bucket_allreduce=SWITCH,
            sub_group_size=NON_NEGATIVE,
            stage3_prefetch_bucket_size=NON_NEGATIVE,
            stage3_max_live_parameters=NON_NEGATIVE,
            stage3_max_reuse_distance=NON_NEGATIVE,
            stage3_model_persistence_threshold=NON_NEGATIVE,
            stage3_module_granularity_threshold=NON_NEGATIVE,
            stage3_use_all_reduce_for_fetch_params=SWITCH,
            memory_efficient_linear=SWITCH,
            mics_hierarchical_params_gather=SWITCH,
            zero_hpz_partition_size=COUNT,
            ignore_unused_parameters=SWITCH,
        ),
    },
    "gradients are always accumulated and reduced in fp32": {
        **_under("", prescale_gradients=SWITCH, fp32_allreduce=SWITCH),
        **_under("", gradient_predivide_factor=POSITIVE, communication_data_type=_DTYPE),
        "data_types.grad_accum_dtype": _DTYPE,
        "bf16.immediate_grad_update": SWITCH,
    },
    "offloaded state is always whole, in pinned memory": {
        ZERO + "cpu_offload_use_pin_memory": SWITCH,
        **_under(ZERO + "offload_optimizer.", pin_memory=SWITCH, ratio=FRACTION, fast_init=SWITCH),
        **_under(ZERO + "offload_optimizer.", buffer_count=COUNT),
        **_under(ZERO + "offload_optimizer.", pipeline_read=SWITCH, pipeline_write=SWITCH),
        **_under(ZERO + "offload_param.", pin_memory=SWITCH, max_in_cpu=NON_NEGATIVE),
        **_under(ZERO + "offload_param.", buffer_count=COUNT, buffer_size=NON_NEGATIVE),
    },
    "any layout loads a checkpoint, and full_state_dict() always gathers": _under(
        ZERO,
        stage3_gather_16bit_weights_on_model_save=SWITCH,
        stage3_gather_fp16_weights_on_model_save=SWITCH,
        elastic_checkpoint=SWITCH,
        load_from_fp32_weights=SWITCH,
    ),
    "there is one optimizer step for every setting": {
        **_under("", zero_allow_untested_optimizer=SWITCH, zero_force_ds_cpu_optimizer=SWITCH),
        "optimizer.legacy_fusion": SWITCH,
        "optimizer.params.torch_adam": SWITCH,
        "bf16.check_grad_overflow": SWITCH,
    },
    "the engine prints no breakdowns": _under(
        "", wall_clock_breakdown=SWITCH, memory_breakdown=SWITCH, dump_state=SWITCH
    ),
    "it tunes only deepspeed.checkpointing; recompute with torch.utils.checkpoint or "
    "--recompute-granularity": _under(
        "activation_checkpointing.",
        partition_activations=SWITCH,
        cpu_checkpointing=SWITCH,
        contiguous_memory_optimization=SWITCH,
        number_checkpoints=COUNT,
        synchronize_checkpoint_boundary=SWITCH,
        profile=SWITCH,
    ),
}
_HINT_KINDS = {key: kind for kinds in _HINTS.values() for key, kind in kinds.items()}
_HINT_REASONS = {key: reason for reason, kinds in _HINTS.items() for key in kinds}

# Sections that only report or tune. Their contents are not read.
_IGNORED_SECTIONS = (
    *("flops_profiler", "tensorboard", "wandb", "csv_monitor", "comet", "comms_logger"),
    *("timers", "aio", "checkpoint"),
)
# Sections for features that megazero lacks. One whose "enabled" is false asks for nothing.
_REFUSED_SECTIONS = (
    *("curriculum_learning", "data_efficiency", "progressive_layer_drop", "sparse_attention"),
    *("compression_training", "quantize_training", "weight_quantization", "eigenvalue"),
    *("amp", "torch_autocast", "pipeline", "tensor_parallel", "compile"),
    *("elasticity", "autotuning", "hybrid_engine", "nebula"),
)
# Switches that are supported in one position only.
_FIXED = {
    ZERO + "zero_quantized_weights": False,
    ZERO + "zero_quantized_nontrainable_weights": False,
    ZERO + "zero_quantized_gradients": False,
    "fp16.fp16_master_weights_and_grads": False,
    "optimizer.params.amsgrad": False,
    "optimizer.params.maximize": False,
    "optimizer.params.bias_correction": True,
}
_UNUSED_PATHS = (ZERO + "offload_optimizer.nvme_path", ZERO + "offload_param.nvme_path")

_KINDS = _WORKING | _HINT_KINDS | dict.fromkeys(_FIXED, SWITCH)
_SECTIONS = {key.rpartition(".")[0] for key in _KINDS} - {""}
_SYNONYMS = {
    "bfloat16": "bf16",
    ZERO + "param_persistence_threshold": ZERO + "stage3_param_persistence_threshold",
    ZERO + "cpu_offload_params": ZERO + "cpu_offload_param",
}


@dataclass
class Stated:
    """What a DeepSpeed configuration says, checked key by key."""

    origin: str
    values: dict[str, Any] = field(default_factory=dict)
    automatic: set[str] = field(default_factory=set)  # Keys that are "auto" or null.
    notices: list[str] = field(default_factory=list)


def read_keys(config: Mapping[str, Any] | str | PathLike[str]) -> Stated:
    if isinstance(config, str | PathLike):
        stated, config = Stated(str(config)), read_mapping(config, syntax=".json")
    elif isinstance(config, Mapping):
        stated = Stated("DeepSpeed config")
    else:
        raise UsageError(
            f"config must be a dict or a JSON file's path, not {type(config).__name__}"
        )
    found = islice(_walk(config, "", stated), MAX_PROBLEMS)
    problems = [f"{stated.origin}: {problem}" for problem in found]
    if problems:
        raise refusal(problems)
    return stated


def _walk(section: Mapping[str, Any], prefix: str, stated: Stated) -> Iterator[str]:
    """Read a section into `stated`, and yield its problems."""
    for name, raw in section.items():
        key = _SYNONYMS.get(f"{prefix}{name}", f"{prefix}{name}")
        if key in _IGNORED_SECTIONS or key in _REFUSED_SECTIONS:
            enabled = raw.get("enabled", bool(raw)) if isinstance(raw, Mapping) else raw
            if enabled and key in _REFUSED_SECTIONS:
                yield f"{key} is not supported; remove it"
            elif enabled:
                stated.notices.append(f"{stated.origin}: {key} has no effect")
        elif key not in _KINDS and key not in _SECTIONS and key not in _UNUSED_PATHS:
            yield f"unknown key {key}{_likeliest(key)}"
        elif key in _UNUSED_PATHS or (raw is None and key not in _WORKING):
            continue
        elif key in _SECTIONS:
            if isinstance(raw, Mapping):
                yield from _walk(raw, key + ".", stated)
            else:
                yield f"{key} must be a section with keys of its own, not {raw!r}"
        elif raw is None or str(raw).lower() == "auto":
            stated.automatic.add(key)
        else:
            yield from _take(key, raw, stated)


def _take(key: str, raw: object, stated: Stated) -> Iterator[str]:
    try:
        value = _KINDS[key].read(raw)
    except ValueError as error:
        yield f"{key} {error}"
        return
    if key in _FIXED:
        if value != _FIXED[key]:
            yield f"{key} = {str(value).lower()} is not supported; remove it"
    elif key in _HINT_REASONS:
        stated.notices.append(f"{stated.origin}: {key} has no effect: {_HINT_REASONS[key]}")
    elif stated.values.setdefault(key, value) != value:
        yield f"{key} is given twice, under two spellings; keep one"


def _likeliest(key: str) -> str:
    """A misspelling within its section, or the right name in the wrong section."""
    section, _, name = key.rpartition(".")
    known = [*_KINDS, *sorted(_SECTIONS), *_IGNORED_SECTIONS, *_REFUSED_SECTIONS]
    paths = [path.rpartition(".") for path in known]
    nearby = suggestion(name, (leaf for parent, _, leaf in paths if parent == section))
    elsewhere = [path for path in known if path.rpartition(".")[2] == name]
    return nearby or (f"; did you mean {elsewhere[0]}?" if elsewhere else "")
