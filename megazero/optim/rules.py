"""Update rules: what one optimizer step does to flat buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from megazero.kernels.interface import AdamSettings, Kernels, Ranges
from megazero.sharding.spec import ParamSpec

# A parameter's settings, under the keys of a torch.optim parameter group.
Hyperparameters = Mapping[str, Any]


@dataclass(frozen=True)
class Update:
    """One unit's shard, all on the device. But for `specs`, the AdamW kernel's arguments.

    `ranges`, `settings`, `steps` and `specs` have one entry per parameter.
    """

    master: Tensor
    grad: Tensor
    state: Mapping[str, Tensor]
    half: Tensor | None
    ranges: Ranges
    settings: Sequence[Hyperparameters | None]
    steps: Tensor
    grad_divisor: Tensor
    skip: Tensor
    specs: Sequence[ParamSpec]  # With the logical shapes, of which a range may be any part.


class UpdateRule(Protocol):
    @property
    def state(self) -> Mapping[str, float]:
        """The names of its state, one value per element, with what they start from."""

    def apply(self, update: Update) -> None: ...


class AdamW:
    def __init__(self, kernels: Kernels) -> None:
        self.state = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
        self._kernel = kernels.adamw

    def apply(self, update: Update) -> None:
        self._kernel(
            update.master,
            update.grad,
            update.state["exp_avg"],
            update.state["exp_avg_sq"],
            update.half,
            update.ranges,
            [None if group is None else self._settings(group) for group in update.settings],
            update.steps,
            update.grad_divisor,
            update.skip,
        )

    @staticmethod
    def _settings(group: Hyperparameters) -> AdamSettings:
        beta1, beta2 = group["betas"]
        return AdamSettings(float(group["lr"]), group["weight_decay"], beta1, beta2, group["eps"])


class MomentumSgd:
    """torch.optim.SGD with momentum and no dampening."""

    def __init__(self, momentum: float) -> None:
        self.state = {"momentum_buffer": 0.0} if momentum else {}
        self._momentum = momentum

    def apply(self, update: Update) -> None:
        for (start, stop), group in zip(update.ranges, update.settings, strict=True):
            if group is None or start == stop:
                continue
            torch._fused_sgd_(
                [update.master[start:stop]],
                [update.grad[start:stop]],
                [buffer[start:stop] for buffer in update.state.values()],
                weight_decay=group["weight_decay"],
                momentum=self._momentum,
                lr=group["lr"],
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,
                grad_scale=update.grad_divisor,
                found_inf=update.skip,
            )
        if update.half is not None:
            update.half.copy_(update.master)
