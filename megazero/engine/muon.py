"""The optimizers that the engine runs as Muon: PyTorch's, and that of DeepSpeed's JSON."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from megazero.config.optimization import NEWTON_SCHULZ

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
            given = list(group["params"])
            for use_muon, own in ((True, muon | group | _ITERATION), (False, adam | group)):
                if params := [param for param in given if (param in matrices) == use_muon]:
                    groups.append(own | {"params": params, "use_muon": use_muon})
        super().__init__(groups, {"weight_decay": settings["weight_decay"], "adjust_lr_fn": None})


def runs_as_muon(optimizer: Optimizer | None) -> bool:
    """A subclass may have a step of its own."""
    return type(optimizer) in (torch.optim.Muon, MuonWithAuxAdam)


def muon_parameters(optimizer: Optimizer | None) -> set[Tensor]:
    groups = optimizer.param_groups if optimizer is not None and runs_as_muon(optimizer) else []
    return {param for group in groups if group.get("use_muon", True) for param in group["params"]}
