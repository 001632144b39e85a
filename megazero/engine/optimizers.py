"""A caller's torch optimizer: it keeps its parameter groups, and the shards keep its state."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from megazero.config.deepspeed.parse import EngineOptimizer
from megazero.engine.muon import MuonWithAuxAdam
from megazero.engine.ops import DeepSpeedCPUAdam, FusedAdam, replace_groups, stand_in
from megazero.errors import UsageError
from megazero.optim.rules import Hyperparameters
from megazero.optim.shared_state import named_state

_ADAMS = (torch.optim.Adam, torch.optim.AdamW, FusedAdam, DeepSpeedCPUAdam)


def build_optimizer(
    config: EngineOptimizer, model: nn.Module, parameters: Iterable[Any]
) -> Optimizer:
    if config.kind == "Muon":
        return MuonWithAuxAdam(model, parameters, **config.params)
    optimizer = getattr(torch.optim, config.kind)([stand_in()], **config.params)
    replace_groups(optimizer, list(parameters))
    return optimizer


def check_optimizer(optimizer: object, model: nn.Module) -> None:
    if not isinstance(optimizer, Optimizer):
        raise UsageError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    known = set(model.parameters())
    for param in groups_by_parameter(optimizer):
        if param not in known:
            raise UsageError(
                f"the optimizer has a parameter of shape {tuple(param.shape)} that the model does "
                "not; make the optimizer after any change to the model"
            )
    states = (state for key, state in optimizer.state.items() if isinstance(key, Tensor))
    if any(state.get("step", 1) for state in states if state):
        raise UsageError(
            f"the {type(optimizer).__name__} has state from earlier steps, which would be lost; "
            "pass a new one, and resume with engine.load_checkpoint"
        )


def groups_by_parameter(optimizer: Optimizer) -> dict[Tensor, Hyperparameters]:
    return {param: group for group in optimizer.param_groups for param in group["params"]}


def is_adamw(optimizer: Optimizer) -> bool:
    """Whether the fused rule computes its update, with the settings that it has now."""
    return type(optimizer) in _ADAMS and all(
        (group["decoupled_weight_decay"] or not group["weight_decay"])
        and not (group["amsgrad"] or group["maximize"])
        for group in optimizer.param_groups
    )


def disable_own_step(optimizer: Optimizer) -> None:
    """From now on the engine steps. Calls that would do nothing say so."""

    def refuse_step(*_: object) -> None:
        raise UsageError("call engine.step() in place of optimizer.step()")

    def warn_of_state(_: Optimizer) -> None:
        warnings.warn(
            "the optimizer's state is sharded, and is not in its state_dict(); "
            "engine.save_checkpoint saves it",
            stacklevel=2,
        )

    def refuse_state(_: Optimizer, saved: dict[str, Any]) -> None:
        if saved.get("state"):
            raise UsageError(
                "the optimizer's state is sharded, so load_state_dict cannot set it; "
                "resume with engine.load_checkpoint"
            )

    optimizer.state = defaultdict(dict, named_state(optimizer))
    optimizer.register_load_state_dict_pre_hook(refuse_state)
    optimizer.register_step_pre_hook(refuse_step)
    optimizer.register_state_dict_pre_hook(warn_of_state)
    vars(optimizer)["_opt_called"] = True  # Or torch's schedulers warn that it never stepped.
