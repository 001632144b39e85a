"""Matmuls in which each run of rows has a matrix of its own, as each expert's tokens do.

PyTorch's grouped matmul is one kernel in bf16 on Hopper and Blackwell. Elsewhere it would be a loop
that reads the groups' sizes from the GPU in every call, so there the loop is ours, over sizes that
were read once.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megazero.kernels.matmul import matmul, write_wgrad

_MOST_GROUPS = 1023
_ALIGNMENT = 8  # In elements: its loads need strides of whole 16 bytes.
_HOPPER, _BLACKWELL = 9, 10


class Groups(NamedTuple):
    """Consecutive runs that cover all rows."""

    ends: Tensor  # int32, on the device.
    sizes: list[int] | None  # On the host. Only the fused kernel can do without them.


def is_fused(shape: Sequence[int], like: Tensor) -> bool:
    """For a stack of matrices of this shape, and the type and device of `like`."""
    count, *edges = shape
    fits = count <= _MOST_GROUPS and not any(edge % _ALIGNMENT for edge in edges)
    if like.dtype != torch.bfloat16 or not fits:
        return False
    return _generation(like.device) in (_HOPPER, _BLACKWELL)


def grouped_matmul(rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    """[rows, inputs] @ [groups, inputs, outputs], without a graph."""
    if len(rows) and is_fused(matrices.shape, rows):
        return F.grouped_mm(rows, matrices, offs=groups.ends)
    result = rows.new_empty((len(rows), matrices.shape[2]))
    assert groups.sizes is not None
    pieces = zip(rows.split(groups.sizes), matrices, result.split(groups.sizes), strict=True)
    for own, matrix, out in pieces:
        if len(own):
            matmul(own, matrix, out=out)
    return result


def write_grouped_wgrad(
    grad: Tensor, x: Tensor, groups: Groups, target: Tensor, written: bool
) -> None:
    """As `write_wgrad` of grad.T @ x for each group, into fp32 [groups, outputs, inputs]."""
    if len(x) and is_fused(target.shape, x):
        product = F.grouped_mm(grad.T, x, offs=groups.ends)  # It has no fp32 output.
        # On Blackwell the kernel leaves an empty group's result unwritten.
        if _generation(x.device) != _HOPPER and not all(groups.sizes or [0]):
            empty = groups.ends.diff(prepend=groups.ends.new_zeros(1)) == 0
            product.masked_fill_(empty[:, None, None], 0)
        (target.add_ if written else target.copy_)(product)
        return
    assert groups.sizes is not None
    for left, right, own in zip(
        grad.split(groups.sizes), x.split(groups.sizes), target, strict=True
    ):
        if len(right):
            write_wgrad(left.T, right, own, written)
        elif not written:
            own.zero_()


@functools.cache
def _generation(device: torch.device) -> int | None:
    if device.type == "meta":  # A dry run stands for an H100.
        return _HOPPER
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)[0]
