"""Unsharded parameters on request, and agreement on what was done to them."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from megazero.distributed.group import Group
from megazero.errors import UsageError
from megazero.zero.checksum import checksum
from megazero.zero.dynamic.guard import ParamManager, StandIn, manager_of, number_of


class GatheredParameters:
    """A context in which `params` are unsharded. All data-parallel ranks enter it together.

    What data-parallel rank `modifier_rank` writes to them is kept. Without one, an edit is kept if
    every rank made it, and is an error otherwise. Parameters that megazero does not hold are left
    alone. `fwd_module` declares a use in another module, which is found without it.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        self._modifier_rank = modifier_rank
        self._by_manager: dict[ParamManager, list[nn.Parameter]] = {}
        self._entered = ExitStack()
        if not enabled or params is None:
            return
        managed = set()
        for param in [params] if isinstance(params, Tensor) else params:
            if param is not None and not isinstance(param, Tensor):
                raise UsageError(
                    f"GatheredParameters takes parameters, not a {type(param).__name__}; "
                    "pass module.parameters()"
                )
            param = param.param if isinstance(param, StandIn) else param
            if isinstance(param, nn.Parameter) and (manager := manager_of(param)) is not None:
                managed.add((param, manager))
        # Callers pass sets too, whose order differs between ranks.
        for param, manager in sorted(managed, key=lambda pair: number_of(pair[0])):
            self._by_manager.setdefault(manager, []).append(param)

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for manager, params in self._by_manager.items():
                stack.enter_context(manager.gathered(params, self._modifier_rank))
            self._entered = stack.pop_all()

    def __exit__(self, *failure: Any) -> None:
        self._entered.__exit__(*failure)


def check_modifier(group: Group, modifier_rank: int | None) -> None:
    if modifier_rank is not None and modifier_rank not in range(group.size):
        raise UsageError(
            f"modifier_rank {modifier_rank} is not a data-parallel rank; use 0 to {group.size - 1}"
        )


def first_unequal(group: Group, tensors: Sequence[Tensor]) -> int | None:
    """The index of the first of `tensors` that is not the same on all ranks."""
    if group.size == 1:
        return None
    everyone = group.all_gather_object([int(checksum(tensor)) for tensor in tensors])
    return next(
        (i for i, sums in enumerate(zip(*everyone, strict=True)) if len(set(sums)) > 1), None
    )


def check_unmodified(group: Group, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    if (index := first_unequal(group, tensors)) is not None:
        raise UsageError(
            f"{names[index]} was changed inside GatheredParameters, and differs between ranks. "
            "Say whose values count, as in modifier_rank=0"
        )


def from_root(group: Group, tensor: Tensor, device: torch.device, root: int = 0) -> Tensor:
    """The root's `tensor`, flat and on `device`. It may share the tensor's memory."""
    values = tensor.detach().to(device).contiguous().view(-1)
    if len(values):
        group.broadcast(values.view(torch.uint8), root)  # Backends lack some types.
    return values
