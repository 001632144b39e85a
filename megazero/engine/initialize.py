"""megazero.initialize: DeepSpeed's entry point."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from megazero.config.deepspeed.parse import read_deepspeed
from megazero.config.environment import ONE_QUEUE, harmful_variables
from megazero.distributed.topology import Topology
from megazero.engine.agreement import check_agreement
from megazero.engine.engine import Engine
from megazero.engine.loader import sharded_loader
from megazero.engine.optimizers import build_optimizer, check_optimizer
from megazero.engine.sharded_model import model_of
from megazero.engine.warmup import WarmupScheduler
from megazero.engine.wrap_policy import sharded_parameters
from megazero.errors import UsageError
from megazero.zero.dynamic.guard import manager_of

Config = Mapping[str, Any] | str | PathLike[str]


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    *,
    config: Config | None = None,
    topology: Topology | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config_params: Config | None = None,
    dist_init_required: bool | None = None,
    **others: object,
) -> tuple[Engine, Optimizer | None, DataLoader[Any] | None, Any]:
    """Put `model` under ZeRO. Returns the engine, the optimizer, the loader and the scheduler.

    All ranks call it together. `config` is DeepSpeed's JSON, as a dict or a path, and may also
    come as `config_params` or `args.deepspeed_config`. `optimizer` and `lr_scheduler` may be
    functions that make one. The ranks are joined if need be, whatever `dist_init_required` is.
    """
    _refuse_others(others)
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    given = [config, config_params, getattr(args, "deepspeed_config", None)]
    if len(sources := [source for source in given if source is not None]) != 1:
        raise UsageError(
            f"initialize got {len(sources)} configurations; give one, as config=, config_params= "
            "or args.deepspeed_config"
        )
    sharded_parameters(model)  # It refuses those that nothing below could handle.
    topology = _topology_for(model, topology)
    settings = read_deepspeed(sources[0], data_size=topology.data.size)
    overridden = [
        f"the configuration's {name} has no effect: initialize was given one"
        for name, passed in (("optimizer", optimizer), ("scheduler", lr_scheduler))
        if passed is not None and getattr(settings, name)
    ]
    if optimizer is None and not settings.optimizer and settings.scheduler:
        overridden.append("the configuration's scheduler has no effect: there is no optimizer")
    settings = replace(settings, notices=(*settings.notices, *overridden, *_cautions(topology)))

    parameters = model.parameters() if model_parameters is None else model_parameters
    if optimizer is None and settings.optimizer:
        optimizer = build_optimizer(settings.optimizer, model, parameters)
    elif callable(optimizer) and not isinstance(optimizer, Optimizer):
        optimizer = optimizer(parameters)
    if optimizer is not None:
        check_optimizer(optimizer, model)
        if lr_scheduler is None and settings.scheduler:
            lr_scheduler = WarmupScheduler(optimizer, settings.scheduler)
        elif callable(lr_scheduler) and not hasattr(lr_scheduler, "step"):
            lr_scheduler = lr_scheduler(optimizer)
    elif lr_scheduler is not None:
        raise UsageError(
            "a scheduler needs an optimizer; pass one, or put one in the configuration"
        )
    if getattr(lr_scheduler, "optimizer", optimizer) is not optimizer:
        raise UsageError("lr_scheduler sets the rate of another optimizer; pass that one as well")

    check_agreement(model, settings, optimizer, lr_scheduler, topology)
    loader = None
    if training_data is not None:
        loader = sharded_loader(training_data, settings, topology, collate_fn)
    return (
        Engine(model, settings, topology, optimizer, lr_scheduler),
        optimizer,
        loader,
        lr_scheduler,
    )


def _cautions(topology: Topology) -> list[str]:
    """The script's environment is its own, TF32 included. This variable slows the engine down."""
    harm = harmful_variables().get(ONE_QUEUE)
    matters = harm and topology.device.type == "cuda" and topology.world.size > 1
    return [f"unset {ONE_QUEUE}=1: {harm}"] if matters else []


def _refuse_others(others: Mapping[str, object]) -> None:
    layout = "pass topology=megazero.Topology(tensor=N), which makes the groups"
    advice = {"mpu": layout, "mesh_param": layout, "distributed_port": "set MASTER_PORT"}
    for name, value in others.items():
        if name not in advice:
            raise UsageError(f"initialize has no argument {name}")
        if value is not None:
            raise UsageError(f"initialize does not take {name}; {advice[name]}")


def _topology_for(model: nn.Module, topology: Topology | None) -> Topology:
    """The given one, else that of zero.Init or a destroyed engine, else all data-parallel."""
    for name, param in model.named_parameters():
        if (manager := manager_of(param)) is None:
            continue
        owner = model_of(param)
        if owner and not owner.destroyed and (owner.trains or owner.module is not model):
            raise UsageError(
                f"the parameter {name} belongs to an engine already; call that one's destroy() "
                "first, or use a new model"
            )
        topology = topology or manager.topology
        if manager.topology.grid != topology.grid:
            raise UsageError(
                f"zero.Init or an earlier engine sharded {name} in another layout; "
                "give both the same topology="
            )
    if topology is not None and topology.context.size > 1:
        raise UsageError(
            f"the topology has {topology.context.size} context-parallel ranks, and initialize "
            "cannot split a model's attention; use context=1, or pretrain_gpt.py"
        )
    if topology is not None and topology.expert.size > 1:
        raise UsageError(
            f"the topology has {topology.expert.size} expert-parallel ranks, and initialize "
            "cannot divide a model's experts; use expert=1, or pretrain_gpt.py"
        )
    if topology is not None and topology.pipeline.size > 1:
        raise UsageError(
            f"the topology has {topology.pipeline.size} pipeline stages, and initialize cannot cut "
            "a model into stages; use pipeline=1, or pretrain_gpt.py"
        )
    return topology or Topology()
