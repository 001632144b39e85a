"""Estimates as a table, and a layout as flags or as a topology file."""

import json
from collections.abc import Sequence

from megazero.config.flag import dashed, spelled
from megazero.config.flags import WORKING
from megazero.config.layout import LayoutConfig
from megazero.config.units import in_units
from megazero.config.values import listing
from megazero.diagnostics.dry_run import EVEN_LOAD
from megazero.models.cost import flops_per_token
from megazero.planning.search import Estimate, Planner

_SECONDS_PER_DAY = 86400


def layout_settings(layout: LayoutConfig) -> dict[str, object]:
    """By flag name. What the search decides is always stated, so that it wins over a --config."""
    zero, recompute = layout.zero, layout.recompute
    decided: dict[str, object] = {
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
        "context_parallel_size": layout.context,
        "expert_model_parallel_size": layout.expert,
        "data_parallel_size": layout.data,
        "micro_batch_size": layout.micro_batch_size,
        "sequence_parallel": layout.sequence_parallel,
        "zero_stage": zero.stage,
        "pipeline_schedule": layout.schedule,
        "recompute_granularity": recompute.granularity,
    }
    if layout.context > 1:
        decided["cp_comm_type"] = layout.context_kind
    rest: dict[str, object] = {
        "num_virtual_stages_per_pipeline_rank": layout.chunks if layout.chunks > 1 else None,
        "account_for_embedding_in_pipeline_split": layout.extra_layers > 1,
        "account_for_loss_in_pipeline_split": layout.extra_layers > 0,
        "expert_tensor_parallel_size": None if layout.split_experts else 1,
        "recompute_method": recompute.method,
        "recompute_num_layers": recompute.num_layers,
        "zero_shard_size": zero.shard_size,
        "offload_optimizer": zero.offload_optimizer,
        "offload_param": zero.offload_param,
        "overlap": zero.overlap,
        "order": layout.order,
        "make_vocab_size_divisible_by": layout.vocab_multiple,
    }
    return decided | _without_defaults(rest)


def layout_flags(layout: LayoutConfig) -> str:
    return " ".join(map(spelled, _without_defaults(layout_settings(layout)).items()))


def topology_file(layout: LayoutConfig, suffix: str) -> str:
    """JSON or TOML where the suffix says so, else YAML, as the trainer reads them."""
    settings = layout_settings(layout)
    if suffix.lower() == ".json":
        return json.dumps(settings, indent=2) + "\n"
    joint = " = " if suffix.lower() == ".toml" else ": "
    return "".join(f"{name}{joint}{json.dumps(value)}\n" for name, value in settings.items())


def describe(planner: Planner, estimates: Sequence[Estimate]) -> str:
    cluster, config, fixed = planner.cluster, planner.request.config, planner.request.fixed
    tokens = config.training.samples * config.data.seq_length
    lines = [
        f"{cluster.gpus} {'CPU ranks' if cluster.cpu else 'GPUs'}, "
        f"{cluster.gpus_per_node} per node, each with {in_units(cluster.usable_bytes)} for tensors",
        f"sustained: {cluster.teraflops:.4g} TFLOP/s; GB/s: memory {cluster.memory_speed:.4g}, "
        f"peers {cluster.peer_speed:.4g}, network {cluster.network_speed:.4g}",
        f"run: {tokens:,} tokens in steps of {config.training.batch.final_size} x "
        f"{config.data.seq_length}, {config.precision.name}",
        *([EVEN_LOAD] if config.model.num_experts else []),
        *([f"fixed: {listing(map(dashed, fixed), 'and')}"] if fixed else []),
        "",
    ]
    columns = [_column(planner, place, estimate) for place, estimate in enumerate(estimates, 1)]
    for row in columns[0]:
        cells = [column[row] for column in columns]
        if any(cells):
            lines.append(f"{row:<24}" + "".join(f"{cell or '-':>15}" for cell in cells))
    return "\n".join([*lines, "", f"best: {layout_flags(estimates[0].layout)}"])


def _column(planner: Planner, place: int, estimate: Estimate) -> dict[str, str]:
    config, layout, memory = planner.request.config, estimate.layout, estimate.memory
    seconds, batch = estimate.timing.seconds, config.training.batch.final_size
    length, zero, recompute = config.data.seq_length, layout.zero, layout.recompute
    flops = flops_per_token(config.model, length) * batch * length
    schedule = f"{layout.schedule} {layout.chunks}" if layout.chunks > 1 else layout.schedule
    some = recompute.method == "block"
    return {
        "estimates": f"#{place}",
        "TP x PP x DP": f"{layout.tensor} x {layout.pipeline} x {layout.data}",
        "context parallel": f"{layout.context}, {layout.context_kind}" * (layout.context > 1),
        "expert parallel": f"{layout.expert}{'' if layout.split_experts else ', whole'}"
        * bool(config.model.num_experts),
        "sequence parallel": "yes" if layout.sequence_parallel else "",
        "ZeRO stage": f"{zero.stage} over {zero.shard_size}"
        if zero.shard_size
        else f"{zero.stage}",
        "schedule": schedule if layout.pipeline > 1 else "",
        "micro-batch": str(layout.micro_batch_size),
        "recomputation": f"{recompute.num_layers} per stage" if some else recompute.granularity,
        "memory per GPU": _size(memory.peak),
        "  weights": _size(memory.weights),
        "  gradients": _size(memory.gradients),
        "  optimizer": _size(memory.optimizer),
        "  activations": _size(memory.activations),
        "  buffers": _size(memory.buffers),
        "offloaded": _size(memory.offloaded),
        "sent per GPU and step": in_units(sum(estimate.bytes_sent.values())),
        **{f"  {axis}": _size(sent) for axis, sent in estimate.bytes_sent.items()},
        "pipeline bubble": f"{estimate.timing.bubble:.1%}",
        "step time": f"{seconds:.4g} s",
        "TFLOP/s per GPU": f"{flops / seconds / layout.world_size / 1e12:.3g}",
        "days to train": f"{config.training.samples / batch * seconds / _SECONDS_PER_DAY:,.2f}",
    }


def _size(count: float) -> str:
    return in_units(count) if count else ""


def _without_defaults(settings: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if value != WORKING[name].fallback}
