"""DeepSpeed's optimizers, as torch's under its names and arguments.

The engine runs their update, on the device, wherever the state is kept.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from megazero.errors import UsageError
from megazero.log import logger


class FusedAdam(torch.optim.Adam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        first, second = map(float, betas)
        super().__init__(
            params,
            lr,
            (first, second),
            eps,
            weight_decay,
            amsgrad,
            decoupled_weight_decay=adam_w_mode,
        )
        if not all(group.get("bias_correction", bias_correction) for group in self.param_groups):
            raise UsageError("Adam without bias_correction is not supported; remove the setting")


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )
        # With offload, accelerate passes the groups of whatever optimizer the script made.
        if foreign := {"momentum", "rho", "momentum_decay", "lambd"} & self.param_groups[0].keys():
            logger.warning(
                f"an optimizer with a {min(foreign)} has been replaced by Adam, as under "
                'DeepSpeed. To keep it, and offload it, set "zero_force_ds_cpu_optimizer": false'
            )


class DeepSpeedCPUAdagrad(torch.optim.Adagrad):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__([stand_in()], lr, weight_decay=weight_decay, eps=eps)
        replace_groups(self, list(model_params))


def stand_in() -> nn.Parameter:
    """To build an optimizer around, as Adagrad would make unsharded state for all that it gets."""
    return nn.Parameter(torch.zeros(1))


def replace_groups(optimizer: torch.optim.Optimizer, entries: list[Any]) -> None:
    """`entries` are parameters or groups of them, as torch.optim takes."""
    if not entries:
        raise UsageError("there is nothing to train: the model or model_parameters is empty")
    optimizer.param_groups.clear()
    for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
        optimizer.add_param_group(group)
