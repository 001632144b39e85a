"""What a run is about to do, in a few lines."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megazero.config.axes import describe_sizes
from megazero.config.environment import variables_in_effect
from megazero.config.gpus import Gpu, find_gpu
from megazero.config.layout import LayoutConfig
from megazero.config.lora import is_adapter
from megazero.config.model import ModelConfig
from megazero.config.run import RunConfig
from megazero.config.units import in_units
from megazero.config.values import listing
from megazero.data.mixed_samples import DatasetUse
from megazero.models.cost import flops_per_token
from megazero.training.trainer import Trainer

_HOST = "host"


@dataclass(frozen=True)
class Summary:
    parameters: int
    flops_per_token: float
    device_name: str
    gpu: Gpu | None
    rows: dict[str, str]


def summarize(trainer: Trainer, datasets: Sequence[DatasetUse] = ()) -> Summary:
    """Collective."""
    config, topology = trainer.config, trainer.topology
    model, device = config.model, topology.device
    specs = trainer.parameter_specs()
    parameters = sum(math.prod(spec.shape) for spec in specs)
    in_blocks = (spec.shape for spec in specs if spec.name.startswith("layers."))
    matrices = sum(math.prod(shape) for shape in in_blocks if len(shape) > 1)
    stacks = (spec for spec in specs if spec.name.endswith((".experts.up", ".experts.down")))
    routed = sum(math.prod(spec.shape) for spec in stacks) if model.num_experts else 0
    idle = routed - routed * model.router_topk // (model.num_experts or 1)
    flops = flops_per_token(model, config.data.seq_length, matrices - idle)
    adapters = sum(math.prod(spec.shape) for spec in specs if is_adapter(spec.name))
    ranks = topology.world.all_gather_object(_state_bytes(trainer))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    rows = {
        "layout": f"{config.layout.world_size} x {name}: {_layout(config.layout)}",
        "parameters": (
            f"{parameters - adapters:,} in {model.num_layers} layers of width {model.hidden_size}, "
            f"{config.precision.name}"
        ),
        **({"experts": _experts(model, parameters - adapters - idle)} if routed else {}),
        **({"LoRA": _lora(model, adapters)} if adapters else {}),
        "batch": _batch(trainer),
        **({"learning rate": _rate(config)} if config.data.chats else {}),
        **{f"dataset {number}": _dataset(use) for number, use in enumerate(datasets, 1)},
        "memory": _memory(max(ranks, key=lambda held: sum(held.values()) - held.get(_HOST, 0))),
        "kernels": _kernels(trainer.kernel_choice.names),
    }
    if config.runtime.compile:
        rows["kernels"] += ", compiled"
    if config.precision.bit_exact:
        rows["bit-exact"] = (
            f"in {config.slices} slices, which every tensor-parallel size must divide"
        )
    if config.training.skip_train:
        del rows["memory"]  # It counts gradients and optimizer state.
        rows.pop("learning rate", None)
    if device.type == "cuda" and (variables := variables_in_effect()):
        rows["environment"] = variables
    return Summary(parameters, flops, name, find_gpu(name), rows)


def _experts(model: ModelConfig, active: int) -> str:
    means = {
        "a loss on each sample": model.aux_loss_coefficient or model.seq_aux_loss_coefficient,
        "a global loss": model.global_aux_loss_coefficient,
        "a bias": model.expert_bias and model.expert_bias_rate and not model.lora_rank,
    }
    return (
        f"{model.router_topk} of {model.num_experts} per token in {len(model.expert_layers)} "
        f"layers, {active:,} active parameters, balanced by "
        f"{listing([name for name, used in means.items() if used] or ['nothing'], 'and')}"
    )


def _lora(model: ModelConfig, parameters: int) -> str:
    return (
        f"{parameters:,} parameters on {' '.join(model.lora_targets)}, rank {model.lora_rank}, "
        f"alpha {model.lora_alpha:g}, dropout {model.lora_dropout:g}; the rest is frozen"
    )


def _rate(config: RunConfig) -> str:
    rate = config.learning_rate
    steps = math.ceil(rate.warmup_samples / config.training.batch.final_size)
    warmup = f"{steps:,} steps of warm-up" if steps else "no warm-up"
    return f"{rate.peak:g}, {warmup}, {rate.style}; weight decay {config.optimizer.weight_decay:g}"


def _batch(trainer: Trainer) -> str:
    config, progress = trainer.config, trainer.progress
    training = config.training
    first, last = training.batch.full_size_at(progress.consumed_samples), training.batch.final_size
    return (
        f"{first if first == last else f'{first} to {last}'} samples of "
        f"{config.data.seq_length} tokens, {config.layout.micro_batch_size} per micro-batch"
        + ("" if training.skip_train else f", for {training.iterations:,} steps")
    )


def _dataset(use: DatasetUse) -> str:
    epochs = f"{use.epochs:,.2f}" if use.epochs >= 0.1 else f"{use.epochs:.2g}"
    return f"{use.name}, {use.tokens:,} tokens, weight {use.weight:.4g}, {epochs} epochs"


def _layout(layout: LayoutConfig) -> str:
    zero, recompute = layout.zero, layout.recompute.granularity
    parts = [
        describe_sizes(layout.sizes),
        f"ZeRO stage {zero.stage}" + (f" over {zero.shard_size} ranks" if zero.shard_size else ""),
        layout.sequence_parallel and "sequence parallel",
        layout.context > 1 and f"context parallel by {layout.context_kind}",
        layout.expert > 1 and f"experts over {layout.expert} ranks",
        not layout.split_experts and "whole experts",
        layout.pipeline > 1 and f"{layout.schedule} schedule",
        layout.chunks > 1 and f"{layout.chunks} chunks per rank",
        recompute != "none" and f"{recompute} recomputation",
        not zero.overlap and "no overlap",
    ]
    return ", ".join(part for part in parts if part)


def _state_bytes(trainer: Trainer) -> Counter[str]:
    """What this rank holds from step to step, once the first has allocated it."""
    held = Counter({"weights": 0, "gradients": 0, "optimizer": 0})
    for unit in trainer.engine.state.units:
        whole, shard, weights = unit.layout.size, unit.layout.shard_size, unit.parameters
        size = weights.shard.element_size() * (whole if weights.persistent else shard)
        held[_HOST if weights.offloaded else "weights"] += size
        if unit.trainable:
            grads = unit.gradients
            held["gradients"] += grads.dtype.itemsize * (whole if grads.persistent else shard)
            copies = len(trainer.optimizer.state_of(unit)) + (weights.shard.dtype != torch.float32)
            offloaded = unit.placement.config.offload_optimizer
            held[_HOST if offloaded else "optimizer"] += 4 * copies * shard
    return held


def _memory(held: dict[str, int]) -> str:
    on_device = {kind: size for kind, size in held.items() if kind != _HOST}
    parts = ", ".join(f"{kind} {in_units(size)}" for kind, size in on_device.items())
    host = f", and {in_units(held[_HOST])} offloaded" if _HOST in held else ""
    return f"{in_units(sum(on_device.values()))} per rank before activations ({parts}){host}"


def _kernels(names: dict[str, str]) -> str:
    operations = defaultdict(list)
    for operation, backend in names.items():
        operations[backend].append(operation)
    if len(operations) == 1:
        return next(iter(operations))
    return "; ".join(f"{backend} for {', '.join(own)}" for backend, own in operations.items())
