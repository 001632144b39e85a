"""What a torch optimizer keeps outside its parameters' state, such as a count of its steps."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map

_NOT_SHARED = ("state", "param_groups", "defaults", "params", "param_names")
_NOT_HELPERS = (Tensor, Optimizer, Mapping, ModuleType, Enum)


def copied(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy whose containers and plain tensors a `step` may change in place."""
    return tree_map(_copied_leaf, dict(entries))


def _copied_leaf(leaf: object) -> object:
    if type(leaf) is Tensor:
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def holders(optimizer: Optimizer) -> dict[str, dict[str, Any]]:
    """Where else a step may count, by attribute: `defaults`, and helper objects with numbers."""
    return {"defaults": optimizer.defaults} | {
        name: vars(value)
        for name, value in vars(optimizer).items()
        if not (callable(value) or isinstance(value, _NOT_HELPERS))
        and _numbers(getattr(value, "__dict__", None))
    }


def emptied(optimizer: Optimizer) -> Optimizer:
    """The same class and shared state, without parameters, hooks or a scheduler's wrapper."""
    empty = object.__new__(type(optimizer))
    attributes = {k: v for k, v in vars(optimizer).items() if k not in _NOT_SHARED}
    for name, value in copied(attributes).items():
        if name not in ("step", "zero_grad"):
            vars(empty)[name] = OrderedDict() if name.endswith("_hooks") else value
    empty.defaults, empty.param_groups = {}, []
    for name, holder in holders(optimizer).items():
        vars(empty)[name] = twin = copy.copy(vars(optimizer)[name])
        (twin if name == "defaults" else vars(twin)).update(copied(holder))
    empty.state = defaultdict(dict, copied(named_state(optimizer)))
    return empty


def named_state(optimizer: Optimizer) -> dict[Any, Any]:
    """The entries of `state` that are no parameter's."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def changes(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The entries with new numbers in them."""
    for name, value in after.items():
        if isinstance(name, str) and name not in _NOT_SHARED and not name.endswith("_hooks"):
            old, new = _numbers(before.get(name)), _numbers(value)
            if len(old) != len(new) or not all(map(_equal, old, new)):
                yield name, value


def _numbers(value: object) -> list[Any]:
    return [
        x for x in tree_leaves(value) if isinstance(x, Number | np.ndarray) or type(x) is Tensor
    ]


def _equal(first: Any, second: Any) -> bool:
    return first is second or torch.equal(
        *(torch.as_tensor(number, device="cpu") for number in (first, second))
    )
