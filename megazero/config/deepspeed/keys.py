"""DeepSpeed's JSON keys, by dotted path: which work, which are hints and which are refused."""

import difflib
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
    text,
)
from megazero.errors import UsageError

ZERO = "zero_optimization."
GATHER_ON_SAVE = tuple(
    f"{ZERO}stage3_gather_{kind}_weights_on_model_save" for kind in ("16bit", "fp16")
)


def _betas(raw: object) -> tuple[float, float]:
    first, second = raw if isinstance(raw, list | tuple) else ()
    return PROBABILITY.read(first), PROBABILITY.read(second)


def _rates(raw: object) -> float | tuple[float, ...]:
    return tuple(map(FACTOR.read, raw)) if isinstance(raw, list | tuple) else FACTOR.read(raw)


def _dtype(raw: object) -> str:
    word = str(raw).lower().removeprefix("torch.")
    for name, spellings in _DTYPES.items():
        if word in (name, *spellings):
            return name
    raise ValueError(raw)


def _under(section: str, **kinds: Kind) -> dict[str, Kind]:
    return {section + key: kind for key, kind in kinds.items()}


# Accelerate says "never" with infinity.
_INTERVAL = replace(SIZE, convert=lambda raw: None if raw == math.inf else SIZE.convert(raw))
_DEVICE = Kind("", "cpu or none (NVMe is not supported)", choice("cpu", "none").convert)
_DTYPES = {"float32": ("fp32", "float"), "float16": ("fp16", "half"), "bfloat16": ("bf16", "bfp16")}
_DTYPE = Kind("", "fp32, fp16 or bf16", _dtype)
_RATES = Kind("", f"{FACTOR.expected}, or a list with one for each parameter group", _rates)
_ANYTHING = Kind("", "anything", lambda raw: raw)

_WORKING = {
    "train_batch_size": BATCH,
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_accumulation_steps": BATCH,
    "gradient_clipping": NON_NEGATIVE,
    "steps_per_print": _INTERVAL,
    "dataloader_drop_last": SWITCH,
    "bf16.enabled": SWITCH,
    **_under("torch_autocast.", enabled=SWITCH, dtype=_DTYPE),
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
        stage3_gather_16bit_weights_on_model_save=SWITCH,
        stage3_gather_fp16_weights_on_model_save=SWITCH,
        mics_shard_size=integer(-1),
        cpu_offload=SWITCH,
        cpu_offload_param=SWITCH,
    ),
    ZERO + "offload_optimizer.device": _DEVICE,
    ZERO + "offload_param.device": _DEVICE,
    "optimizer.type": choice("Adam", "AdamW", "SGD", "Adagrad", "Muon"),
    **_under(
        "optimizer.params.",
        lr=FACTOR,
        muon_lr=FACTOR,
        adam_lr=FACTOR,
        ns_method=choice("gram", "standard"),  # Two ways to the same result.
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
        warmup_min_lr=_RATES,
        warmup_max_lr=_RATES,
        warmup_num_steps=COUNT,
        warmup_type=text(""),
        total_num_steps=COUNT,  # transformers gives 0 to an engine that only evaluates.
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
            stage3_allgather_sequential=SWITCH,
            memory_efficient_linear=SWITCH,
            retain_gpu_grad_partition_until_step=SWITCH,
            parameter_alignment=_ANYTHING,
            legacy_stage1=SWITCH,
            mics_hierarchical_params_gather=SWITCH,
            zero_hpz_partition_size=COUNT,
            ignore_unused_parameters=SWITCH,
        ),
    },
    "ranks may take different paths through any module": {ZERO + "leaf_module": _ANYTHING},
    "gradients are always accumulated and reduced in fp32": {
        **_under("", prescale_gradients=SWITCH, fp32_allreduce=SWITCH),
        **_under("", gradient_predivide_factor=POSITIVE, communication_data_type=_DTYPE),
        "seq_parallel_communication_data_type": _DTYPE,
        "data_types.grad_accum_dtype": _DTYPE,
        "torch_autocast.lower_precision_safe_modules": _ANYTHING,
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
    "any layout loads a checkpoint, from its fp32 weights": _under(
        ZERO,
        elastic_checkpoint=SWITCH,
        load_from_fp32_weights=SWITCH,
        pipeline_loading_checkpoint=SWITCH,
    ),
    "there is one optimizer step for every setting": {
        **_under("", zero_allow_untested_optimizer=SWITCH, zero_force_ds_cpu_optimizer=SWITCH),
        "optimizer.legacy_fusion": SWITCH,
        "optimizer.params.torch_adam": SWITCH,
        **_under("bf16.", check_grad_overflow=SWITCH, check_overflow=SWITCH),
        **_under(ZERO, compute_grad_norm=SWITCH, override_module_apply=SWITCH),
    },
    "the engine prints no breakdowns or traces": {
        **_under("", wall_clock_breakdown=SWITCH, memory_breakdown=SWITCH, dump_state=SWITCH),
        **_under(ZERO, log_trace_cache_warnings=SWITCH, enable_sanity_checks=SWITCH),
    },
    "recomputation keeps each block's input, whole and on the device": _under(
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
    *("timers", "aio", "checkpoint", "compile", "log_level", "disable_python_gc"),
)
# Sections for features that megazero lacks. One whose "enabled" is false asks for nothing.
_REFUSED_SECTIONS = (
    *("curriculum_learning", "data_efficiency", "progressive_layer_drop", "sparse_attention"),
    *("compression_training", "quantize_training", "weight_quantization", "eigenvalue"),
    *("amp", "pipeline", "tensor_parallel", "expert_parallel", "datastates"),
    *("elasticity", "autotuning", "hybrid_engine", "nebula", ZERO + "zenflow", ZERO + "reflow"),
)
# The key that turns a section on, where that is not "enabled", and the values that leave it off.
_SECTION_SWITCHES: Mapping[str, tuple[str, tuple[object, ...]]] = {
    "compile": ("deepcompile", (False,)),
    "tensor_parallel": ("autotp_size", (0, 1)),
}
# Keys that are supported with one value only.
_FIXED: Mapping[str, object] = {
    "managed_gradient_accumulation": True,
    "gradient_allreduce_op": "mean",
    "sequence_parallel_size": 1,
    "bf16.bf16_master_weights_and_grads": False,
    "bf16.bf16_optimizer_states": False,
    ZERO + "offload_optimizer.super_offload": False,
    ZERO + "zero_quantized_weights": False,
    ZERO + "zero_quantized_nontrainable_weights": False,
    ZERO + "zero_quantized_gradients": False,
    "fp16.fp16_master_weights_and_grads": False,
    "optimizer.params.amsgrad": False,
    "optimizer.params.maximize": False,
    "optimizer.params.bias_correction": True,
}
_MOST_KEYS = 500  # With a script's own. Each unknown one costs a search for a near miss.
_UNUSED_PATHS = (ZERO + "offload_optimizer.nvme_path", ZERO + "offload_param.nvme_path")

_KINDS = _WORKING | _HINT_KINDS
_KINDS |= {key: SWITCH if isinstance(value, bool) else _ANYTHING for key, value in _FIXED.items()}
_SECTIONS = {key.rpartition(".")[0] for key in _KINDS} - {""}
_SYNONYMS = {
    "bfloat16": "bf16",
    **{key.replace("stage3_", ""): key for key in _KINDS if "stage3_" in key},
    ZERO + "cpu_offload_params": ZERO + "cpu_offload_param",
}
_TOP_LEVEL = {key.partition(".")[0] for key in (*_KINDS, *_SYNONYMS)}
_TOP_LEVEL |= {*_IGNORED_SECTIONS, *_REFUSED_SECTIONS}


@dataclass
class Stated:
    """What a DeepSpeed configuration says, checked key by key."""

    origin: str
    document: Mapping[str, Any]  # As it was given.
    values: dict[str, Any] = field(default_factory=dict)
    automatic: set[str] = field(default_factory=set)  # Keys that are "auto" or null.
    notices: list[str] = field(default_factory=list)


def read_keys(config: Mapping[str, Any] | str | PathLike[str]) -> Stated:
    if isinstance(config, str | PathLike):
        stated = Stated(str(config), read_mapping(config, syntax=".json"))
    elif isinstance(config, Mapping):
        stated = Stated("DeepSpeed config", config)
    else:
        raise UsageError(
            f"config must be a dict or a JSON file's path, not {type(config).__name__}"
        )
    found = islice(_walk(stated.document, "", stated), MAX_PROBLEMS)
    problems = [f"{stated.origin}: {problem}" for problem in found]
    if problems:
        raise refusal(problems)
    return stated


def _walk(section: Mapping[str, Any], prefix: str, stated: Stated) -> Iterator[str]:
    """Read a section into `stated`, and yield its problems."""
    for name, raw in sorted(section.items(), key=lambda item: "." in str(item[0])):
        key = _SYNONYMS.get(f"{prefix}{name}", f"{prefix}{name}")
        # TRL adds dotted keys at the top, where DeepSpeed does not read them: the section's count.
        if str(name).startswith(("_", "#", "//")) or ("." in str(name) and key in stated.values):
            continue
        if key == "torch_autocast" and not _is_enabled(key, raw):
            continue
        if key in _IGNORED_SECTIONS or key in _REFUSED_SECTIONS:
            enabled = _is_enabled(key, raw)
            if enabled and key in _REFUSED_SECTIONS:
                yield f"{key} is not supported; remove it"
            elif enabled:
                stated.notices.append(f"{stated.origin}: {key} has no effect")
        elif key not in _KINDS and key not in _SECTIONS and key not in _UNUSED_PATHS:
            if "." in key or _is_near_miss(key.lower()):
                yield f"unknown key {key}{_likeliest(key.lower())}"
            elif len(section) > _MOST_KEYS:
                yield f"unknown key {key}, in a file with over {_MOST_KEYS} top-level keys"
            else:  # Scripts keep settings of their own in the file.
                stated.notices.append(f"{stated.origin}: {key} has no effect: the key is unknown")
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


def _is_enabled(key: str, section: object) -> bool:
    if not isinstance(section, Mapping):
        return bool(section)
    if "enabled" in section or key not in _SECTION_SWITCHES:
        return bool(section.get("enabled", section))
    switch, off = _SECTION_SWITCHES[key]
    return section[switch] not in off if switch in section else bool(section)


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


def _is_near_miss(name: str) -> bool:
    """For a top-level key. It must be closer than a script's own eval_batch_size is."""
    return (
        any(f"{section}.{name}" in _KINDS for section in (ZERO[:-1], "fp16"))
        or name in (key.removeprefix(ZERO) for key in _SECTIONS)
        or any(key.startswith(f"{name}_") or sorted(key) == sorted(name) for key in _TOP_LEVEL)
        or bool(difflib.get_close_matches(name, _TOP_LEVEL, cutoff=0.85))
    )


def _likeliest(key: str) -> str:
    """A misspelling within its section, or the right name in the wrong section."""
    section, _, name = key.rpartition(".")
    known = [*_KINDS, *sorted(_SECTIONS), *_IGNORED_SECTIONS, *_REFUSED_SECTIONS]
    paths = [path.rpartition(".") for path in known]
    nearby = suggestion(name, (leaf for parent, _, leaf in paths if parent == section))
    elsewhere = [path for path in known if path.rpartition(".")[2] == name]
    return nearby or (f"; did you mean {elsewhere[0]}?" if elsewhere else "")
