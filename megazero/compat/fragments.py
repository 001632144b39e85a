"""deepspeed.utils.safe_*: one parameter's fp32 weights, gradient or optimizer state.

All data-parallel ranks make each call. A "local" value is the flat run of elements that this rank
holds, which may be empty.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from megazero.config.values import listing
from megazero.engine.sharded_model import ShardedModel, model_of
from megazero.errors import UsageError
from megazero.zero.dynamic.gathered import GatheredParameters
from megazero.zero.dynamic.voted_order import Fence
from megazero.zero.param_group import FlatParamGroup

_Call = TypeVar("_Call", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Fragment:
    """A parameter's part of one of its unit's shards, which holds `scale` times the values."""

    unit: FlatParamGroup
    index: int
    shard: Tensor
    scale: float = 1.0

    @property
    def own(self) -> Tensor:
        self.unit.placement.offload.synchronize()
        return self.shard[slice(*self.unit.layout.ranges[self.index])]

    def full(self) -> Tensor:
        return self.unit.all_gather_param(self.index, self.shard).div_(self.scale)

    def local(self) -> Tensor:
        return self.own.to(self.unit.steps) / self.scale

    def set_full(self, value: Tensor) -> None:
        self._check(value, self.unit.layout.shapes[self.index])
        self.set_local(self.unit.own_range(self.index, self.shard, value.flatten())[1])

    def set_local(self, value: Tensor) -> None:
        self._check(value, tuple(self.own.shape))
        self.own.copy_(value.detach().float() * self.scale)

    def _check(self, value: Tensor, shape: tuple[int, ...]) -> None:
        if value.shape != shape:
            name = self.unit.specs[self.index].name
            raise UsageError(f"{name} needs a value of shape {shape}, not {tuple(value.shape)}")


def _locate(param: Tensor) -> tuple[ShardedModel, FlatParamGroup, int]:
    if (model := model_of(param)) is None:
        raise UsageError(
            f"the tensor of shape {tuple(param.shape)} is no engine's parameter; before "
            "initialize, read it directly or inside zero.GatheredParameters"
        )
    return model, *model.coordinator.places[param]


def _weights(param: Tensor) -> _Fragment:
    model, unit, index = _locate(param)
    model.keep_all_edits([param])
    return _Fragment(unit, index, unit.weights)


def _publish(param: nn.Parameter, fragment: _Fragment) -> None:
    """Give the model the new weights. The master keeps what its type has over the model's."""
    values = fragment.full()
    with GatheredParameters(param), torch.no_grad():
        param.copy_(values)


def _gradient(param: Tensor) -> _Fragment | None:
    model, unit, index = _locate(param)
    used = model.gradients_so_far()
    if not used:
        raise UsageError("there are no gradients now; ask between backward() and step()")
    if unit.sharded_params[index] not in used:
        return None
    return _Fragment(unit, index, unit.gradients.shard, model.loss_scale)


def _needed_gradient(param: Tensor) -> _Fragment:
    if (fragment := _gradient(param)) is None:
        raise UsageError(
            f"{_locate(param)[0].names[param]} has no gradient in this step to replace"
        )
    return fragment


def _state(param: Tensor, key: str) -> _Fragment:
    model, unit, index = _locate(param)
    if key not in (state := model.optimizer_state(unit)):
        kept = listing(state or ["nothing"], "and")
        raise UsageError(f"the optimizer keeps {kept} for each element, and not {key!r}")
    return _Fragment(unit, index, unit.add_state(key, state[key]))


def _started_state(param: Tensor, key: str) -> _Fragment:
    fragment = _state(param, key)
    if not fragment.unit.steps[fragment.index]:  # The first update may start it afresh.
        name = _locate(param)[0].names[param]
        raise UsageError(f"{name} has no optimizer state to replace before its first update")
    return fragment


def _on_all_ranks(call: _Call) -> _Call:
    """A rank that named another parameter would get a mix of the two."""

    @functools.wraps(call)
    def checked(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        model = _locate(param)[0]
        keys = [word for word in (*args, *kwargs.values()) if isinstance(word, str)]
        arguments = ", ".join([model.names[param], *keys])
        model.agree(Fence.SAFE_GET_OR_SET, f"{call.__name__}({arguments})")
        return call(param, *args, **kwargs)

    return cast(_Call, checked)


@_on_all_ranks
def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    return _weights(param).full()


@_on_all_ranks
def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    return _weights(param).local()


@_on_all_ranks
def safe_set_full_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    (fragment := _weights(param)).set_full(value)
    _publish(param, fragment)


@_on_all_ranks
def safe_set_local_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    (fragment := _weights(param)).set_local(value)
    _publish(param, fragment)


@_on_all_ranks
def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """What has accumulated so far, before clipping. None if no rank has used the parameter."""
    return fragment.full() if (fragment := _gradient(param)) else None


@_on_all_ranks
def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return fragment.local() if (fragment := _gradient(param)) else None


@_on_all_ranks
def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _needed_gradient(param).set_full(value)


@_on_all_ranks
def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    _needed_gradient(param).set_local(value)


@_on_all_ranks
def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    return _state(param, optim_state_key).full()


@_on_all_ranks
def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    return _state(param, optim_state_key).local()


@_on_all_ranks
def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _started_state(param, optim_state_key).set_full(value)


@_on_all_ranks
def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _started_state(param, optim_state_key).set_local(value)
