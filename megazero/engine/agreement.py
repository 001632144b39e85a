"""What all ranks of an engine must have been started with."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from megazero.config.deepspeed.parse import EngineConfig
from megazero.distributed.agreement import require_agreement
from megazero.distributed.topology import Topology


def check_agreement(
    model: nn.Module,
    config: EngineConfig,
    optimizer: Optimizer | None,
    scheduler: object,
    topology: Topology,
) -> None:
    require_agreement(topology, dict(_describe(model, config, optimizer, scheduler)))


def _describe(
    model: nn.Module, config: EngineConfig, optimizer: Optimizer | None, scheduler: object
) -> Iterator[tuple[str, str]]:
    yield from _flattened("the setting ", asdict(replace(config, notices=(), document={})))
    yield "the optimizer", type(optimizer).__name__
    yield "the scheduler", type(scheduler).__name__
    groups: dict[nn.Parameter, str] = {}
    for number, group in enumerate(optimizer.param_groups if optimizer else ()):
        groups |= dict.fromkeys(group["params"], f" in optimizer group {number}")
        for key, value in sorted(group.items()):
            if isinstance(value, float | int | tuple):
                yield f"{key} of optimizer group {number}", str(value)
    for name, param in model.named_parameters():
        frozen = "" if param.requires_grad else " frozen"
        split = " split" if getattr(param, "tensor_model_parallel", False) else ""
        kind = f"{param.dtype} {list(param.shape)}{frozen}{split}{groups.get(param, '')}"
        yield f"the parameter {name}", kind
    for name, buffer in model.named_buffers():
        yield f"the buffer {name}", f"{buffer.dtype} {list(buffer.shape)}"


def _flattened(prefix: str, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in sorted(settings.items()):
        if isinstance(value, Mapping):
            yield from _flattened(f"{prefix}{key}.", value)
        else:
            yield prefix + key, str(value)
