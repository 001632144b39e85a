"""Keeps autograd from holding on to gathered parameters between forward and backward."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from megazero.zero.param_group import FlatParamGroup


@dataclass(frozen=True)
class _Reference:
    unit: FlatParamGroup
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class _Kept:
    tensor: Tensor
    version: int


def save_by_reference(
    gathered: Callable[[], Iterable[FlatParamGroup]], need: Callable[[FlatParamGroup], None]
) -> saved_tensors_hooks:
    """A context in which autograd saves a view of a gathered unit as its place in the unit.

    Backward calls `need(unit)`, which must leave the unit gathered, and takes the view again.
    """

    def pack(tensor: Tensor) -> _Reference | _Kept:
        if tensor.layout == torch.strided and torch._C._has_storage(tensor):
            for unit in gathered():
                unsharded = unit.parameters.unsharded
                if (
                    unsharded is not None
                    and unsharded.dtype == tensor.dtype
                    and unsharded.untyped_storage() is tensor.untyped_storage()
                ):
                    offset = int(tensor.storage_offset())
                    return _Reference(unit, tensor.size(), tensor.stride(), offset)
        # Detached, or an output would own its own graph node in a cycle.
        return _Kept(tensor.detach(), tensor._version)

    def unpack(saved: _Reference | _Kept) -> Tensor:
        if isinstance(saved, _Kept):
            if saved.tensor._version != saved.version:  # Hooks turn autograd's own check off.
                raise RuntimeError(
                    f"a tensor of shape {tuple(saved.tensor.shape)} that backward needs has been "
                    "modified by an inplace operation"
                )
            return saved.tensor
        need(saved.unit)
        unsharded = saved.unit.parameters.unsharded
        assert unsharded is not None
        return unsharded.as_strided(saved.size, saved.stride, saved.offset)

    return saved_tensors_hooks(pack, unpack)
