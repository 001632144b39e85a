"""The optimizers that the engine runs as Muon: PyTorch's, and that of DeepSpeed's JSON."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from megazero.config.optimization import NEWTON_SCHULZ
from megazero.errors import UsageError
from megazero.sharding.spec import MUON_GROUP
from megazero.zero.param_group import FlatParamGroup

_NOT_MATRICES = ("embed", "lm_head")  # In a parameter's name, as DeepSpeed has it.
_ITERATION = {"ns_coefficients": NEWTON_SCHULZ["simple"][0], "ns_steps": 5, "eps": 1e-7}


class MuonWithAuxAdam(Optimizer):
    """Each group of `parameters` becomes one for Muon and one for AdamW. The engine steps both."""

    def __init__(self, model: nn.Module, parameters: Iterable[Any], **settings: Any) -> None:
        def rate(own: str, default: float) -> float:
            return next(x for x in (settings[own], settings["lr"], default) if x is not None)

        muon = {"lr": rate("muon_lr", 0.02), "momentum": settings["momentum"], "nesterov": True}
        adam = {"lr": rate("adam_lr", 3e-4), "betas": settings["betas"], "eps": settings["eps"]}
        matrices = {
            param
            for name, param in model.named_parameters()
            if param.dim() > 1 and not any(word in name.lower() for word in _NOT_MATRICES)
        }
        entries, groups = list(parameters), []
        for group in entries if entries and isinstance(entries[0], dict) else [{"params": entries}]:
            params = group["params"]
            listed = [params] if isinstance(params, Tensor) else params
            given = [each[1] if isinstance(each, tuple) else each for each in listed]
            chosen = matrices if group.get("use_muon", True) else ()
            for use_muon, own in ((True, muon | group | _ITERATION), (False, adam | group)):
                if params := [param for param in given if (param in chosen) == use_muon]:
                    groups.append(own | {"params": params, "use_muon": use_muon})
        # Schedulers look here for what they may set. A group that is added later is AdamW's.
        shared = {"weight_decay": settings["weight_decay"], "adjust_lr_fn": None}
        super().__init__(groups, adam | shared | {"use_muon": False})


def runs_as_muon(optimizer: Optimizer | None) -> bool:
    """A subclass may have a step of its own."""
    return type(optimizer) in (torch.optim.Muon, MuonWithAuxAdam)


def refuse_new_matrices(optimizer: Optimizer, units: Iterable[FlatParamGroup]) -> None:
    """A unit's update rule is fixed when the model is flattened."""
    wanted = muon_parameters(optimizer)
    for sharded in (sharded for unit in units for sharded in unit.sharded_params) if wanted else ():
        if sharded.param in wanted and sharded.spec.optimizer_group != MUON_GROUP:
            raise UsageError(
                f"{sharded.spec.name} was added to Muon after initialize; give Muon all its "
                "parameters before, frozen ones too"
            )


def muon_parameters(optimizer: Optimizer | None) -> set[Tensor]:
    groups = optimizer.param_groups if optimizer is not None and runs_as_muon(optimizer) else []
    return {param for group in groups if group.get("use_muon", True) for param in group["params"]}
