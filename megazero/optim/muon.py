"""Muon (Jordan et al., 2024): a matrix moves along its momentum, made nearly orthogonal.

The first and the last part of its step are elementwise, and run on the shards. In between,
`whole_matrices.py` brings each matrix to one rank for the Newton-Schulz iteration. Throughout, the
gradient's own buffer holds the direction.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megazero.distributed.topology import Topology
from megazero.optim.matrices import Matrix
from megazero.optim.rules import Hyperparameters, Update
from megazero.optim.whole_matrices import Task, WholeMatrices
from megazero.sharding.spec import ParamSpec
from megazero.zero.param_group import FlatParamGroup

MOMENTUM = "momentum_buffer"
Settings = Sequence[Hyperparameters | None]  # For each parameter of a unit.

# By torch's `adjust_lr_fn`, or Megatron's --muon-scale-mode: the factor for rows and columns.
_SCALES: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys((None, "original", "shape_scaling"), lambda r, c: math.sqrt(max(1, r / c))),
    "match_rms_adamw": lambda r, c: 0.2 * math.sqrt(max(r, c)),
    "spectral": lambda r, c: math.sqrt(max(r, c)),
    "unit_rms_norm": lambda r, c: math.sqrt(r / c),
}


@dataclass(frozen=True)
class NewtonSchulz:
    """Moves the singular values of [matrices, rows, columns] towards 1."""

    coefficients: tuple[tuple[float, ...], ...]  # a, b and c for each step.
    epsilon: float
    apart: bool = False  # One matrix at a time: a batch's size may change a matmul's rounding.

    def __call__(self, stack: Tensor) -> Tensor:
        if self.apart:
            return torch.cat([self._iterate(matrix.clone()) for matrix in stack.split(1)])
        return self._iterate(stack)

    def _iterate(self, stack: Tensor) -> Tensor:
        tall = stack.shape[1] > stack.shape[2]
        x = stack.mT if tall else stack
        x.div_(torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp_(min=self.epsilon))
        for a, b, c in self.coefficients:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.mT if tall else x


class Muon:
    """Its settings have the keys of torch.optim.Muon's.

    `ns_coefficients` may also be several triples, which the steps take in turn, and `extra_scale`
    multiplies the direction. All ranks build it together.
    """

    def __init__(
        self,
        topology: Topology,
        matrices_of: Callable[[ParamSpec], list[Matrix]],
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self.state = {MOMENTUM: 0.0}
        self._whole = WholeMatrices(topology, matrices_of, dtype)

    def advance(
        self,
        unit: FlatParamGroup,
        momentum: Tensor,
        settings: Settings,
        divisor: Tensor,
        skip: Tensor,
    ) -> None:
        """Update the momentum, and leave the direction in the gradient."""
        for (start, stop), group in zip(unit.update_ranges, settings, strict=True):
            if group is None or start == stop:
                continue
            grad, own, decay = (
                unit.gradients.shard[start:stop],
                momentum[start:stop],
                group["momentum"],
            )
            # A skipped step's gradient would spoil even what it is added to with a weight of 0.
            grad.div_(divisor).masked_fill_(skip.bool(), 0)
            own.lerp_(grad, (1 - skip) * (1 - decay))
            if group["nesterov"]:
                grad.lerp_(own, decay)
            else:
                grad.copy_(own)

    def orthogonalize(self, units: Mapping[FlatParamGroup, Settings]) -> None:
        """Collective."""
        self._whole.transform(
            tuple(
                Task(unit, index, _iteration(group, unit), _SCALES[group["adjust_lr_fn"]])
                for unit, settings in units.items()
                for index, group in enumerate(settings)
                if group is not None
            )
        )

    def apply(self, update: Update) -> None:
        taken = 1 - update.skip
        for (start, stop), group in zip(update.ranges, update.settings, strict=True):
            if group is None or start == stop:
                continue
            master, rate = update.master[start:stop], float(group["lr"])
            if group["weight_decay"]:
                master.mul_(1 - taken * (rate * group["weight_decay"]))
            master.addcmul_(
                update.grad[start:stop], taken, value=-rate * group.get("extra_scale", 1)
            )
        if update.half is not None:
            update.half.copy_(update.master)


def _iteration(group: Hyperparameters, unit: FlatParamGroup) -> NewtonSchulz:
    given = group["ns_coefficients"]
    triples = given if isinstance(given[0], Sequence) else [given]
    steps = (tuple(triples[step % len(triples)]) for step in range(group["ns_steps"]))
    return NewtonSchulz(tuple(steps), group["eps"], unit.placement.bit_exact)
