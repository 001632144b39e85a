"""From flags and the size of the world to a LayoutConfig."""

import math
import re

from megazero.config.flag import spelled
from megazero.config.layout import ContextKind, LayoutConfig, RecomputeConfig, ZeroConfig
from megazero.config.model import ModelConfig
from megazero.config.settings import Settings
from megazero.config.validation import divisors, zero_ranks
from megazero.config.values import listing

_MAY_BRING_EXPERTS = ("num_experts", "init_from_hf", "hf_config")
_EXPERT_FLAGS = ("expert_model_parallel_size", "expert_tensor_parallel_size")


def resolve_world(settings: Settings, launched: int) -> int:
    """How many ranks run. `launched` is the launcher's count, or 0 without a launcher."""
    nproc = settings["nproc"]
    if launched and nproc and nproc != launched:
        settings.problems.append(
            f"--nproc {nproc} contradicts the launcher, which has started {launched} ranks; "
            "leave it out"
        )
    least = settings["zero_shard_size"] or settings["num_distributed_optimizer_instances"] or 1
    if settings.stored_model or any(map(settings.__getitem__, _MAY_BRING_EXPERTS)):
        least = math.lcm(least, settings["expert_model_parallel_size"])
    data = settings["data_parallel_size"] or least // math.gcd(least, _context(settings))
    return launched or nproc or _model_ranks(settings) * data


def resolve_data_size(settings: Settings, world: int) -> int:
    """It need not fit the world: the layout check says so, and what would."""
    return settings["data_parallel_size"] or max(1, world // _model_ranks(settings))


def _model_ranks(settings: Settings) -> int:
    """Those that work on the same samples."""
    layers = settings["tensor_model_parallel_size"] * settings["pipeline_model_parallel_size"]
    return layers * _context(settings)


def _context(settings: Settings) -> int:
    return settings["context_parallel_size"]


def resolve_layout(settings: Settings, model: ModelConfig, data_size: int) -> LayoutConfig:
    settings.require("micro_batch_size")
    if settings["tensor_model_parallel_size"] == 1:
        settings.ignore("sequence_parallel", "with --tensor-model-parallel-size 1")
        settings.ignore("tp_comm_overlap", "with --tensor-model-parallel-size 1")
    extra = sum(settings[f"account_for_{end}_in_pipeline_split"] for end in ("embedding", "loss"))
    chunks = _chunks(settings, model.num_layers + extra)
    for name in () if model.num_experts else _EXPERT_FLAGS:
        settings.ignore_changed(name, "without --num-experts")
    expert = settings["expert_model_parallel_size"]
    axes = re.split(r"[-_,\s]+", settings["order"].lower())
    unused = ("cp",) * (_context(settings) == 1) + ("ep",) * (expert == 1)
    return settings.build(
        LayoutConfig,
        tensor=settings["tensor_model_parallel_size"],
        pipeline=settings["pipeline_model_parallel_size"],
        data=data_size,
        order="-".join(axis for axis in axes if axis not in unused),
        micro_batch_size=settings["micro_batch_size"],
        schedule=settings["pipeline_schedule"],
        chunks=chunks,
        extra_layers=extra,
        zero=_zero(settings, data_size * _context(settings)),
        recompute=_recompute(settings),
        context=_context(settings),
        context_kind=_context_kind(settings),
        expert=expert,
        split_experts=_splits_experts(settings),
    )


def _splits_experts(settings: Settings) -> bool:
    size, tensor = settings["expert_tensor_parallel_size"], settings["tensor_model_parallel_size"]
    if size not in (None, 1, tensor):
        settings.fail(
            f"--expert-tensor-parallel-size {size} must be 1, for whole experts, or the "
            f"tensor-parallel size {tensor}"
        )
    return size in (None, tensor)


def _context_kind(settings: Settings) -> ContextKind:
    """Megatron takes one for each layer. Every kind gives the same result."""
    kinds = {kind.replace("allgather", "all_gather") for kind in settings["cp_comm_type"]}
    if _context(settings) == 1:
        settings.ignore_changed("cp_comm_type", "with --context-parallel-size 1")
    elif kinds == {"a2a"}:
        return "a2a"
    elif kinds != {"all_gather"}:
        settings.notices.append(f"--cp-comm-type {' '.join(sorted(kinds))} runs as all_gather")
    return "all_gather"


def _chunks(settings: Settings, num_layers: int) -> int:
    if settings["pipeline_schedule"] != "interleaved":
        return 1
    by_count, by_size = (
        "num_virtual_stages_per_pipeline_rank",
        "num_layers_per_virtual_pipeline_stage",
    )
    pipeline, chunks = settings["pipeline_model_parallel_size"], settings[by_count] or 2
    if settings.one_of(by_count, by_size) == by_size:
        chunks, rest = divmod(num_layers, pipeline * settings[by_size])
        if rest and chunks > 1 and pipeline > 1:
            settings.notices.append(
                f"{num_layers} layers do not fill chunks of {settings[by_size]} evenly; "
                f"each of the {pipeline} stages gets {chunks} chunks, some of them larger"
            )
    if pipeline > 1 and chunks > 1:
        settings.settle({by_count: chunks})
        return chunks
    lacking = "pipeline stage" if pipeline == 1 else "chunk a stage"
    settings.notices.append(f"the interleaved schedule needs more than one {lacking}; using 1f1b")
    settings.drop("pipeline_schedule", by_count, by_size)
    return 1


def _zero(settings: Settings, zero_size: int) -> ZeroConfig:
    _apply_instances(settings, zero_size)
    if settings["use_distributed_optimizer"] and settings["zero_stage"] == 0:
        if settings.given("zero_stage"):
            settings.ignore("use_distributed_optimizer", "beside --zero-stage 0")
        else:
            settings.settle({"zero_stage": 1})
    return ZeroConfig(
        stage=settings["zero_stage"],
        shard_size=settings["zero_shard_size"],
        offload_optimizer=settings["offload_optimizer"],
        offload_param=settings["offload_param"],
        overlap=settings["overlap"],
    )


def _apply_instances(settings: Settings, zero_size: int) -> None:
    name = "num_distributed_optimizer_instances"
    instances = settings[name] or 1
    if instances == 1:
        return
    if settings["zero_shard_size"]:
        settings.ignore(name, "beside --zero-shard-size")
    elif settings.given("zero_stage") and settings["zero_stage"] == 0:
        settings.ignore(name, "beside --zero-stage 0")
    elif zero_size % instances:
        ranks = zero_ranks(zero_size, _context(settings))
        settings.fail(
            f"{spelled((name, instances))} does not divide {ranks}; "
            f"use {listing(divisors(zero_size), 'or')}"
        )
    else:
        stage = settings["zero_stage"] or 1
        settings.settle({"zero_stage": stage, "zero_shard_size": zero_size // instances})


def _recompute(settings: Settings) -> RecomputeConfig:
    if settings["activations_checkpoint_method"]:
        settings.settle({"recompute_method": settings["activations_checkpoint_method"]})
    return RecomputeConfig(
        granularity=settings["recompute_granularity"],
        method=settings["recompute_method"],
        num_layers=settings["recompute_num_layers"],
    )
