"""Matmuls with a weight: the device's BLAS, unless PyTorch has a faster library for this CPU."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from megazero.sharding.parameter import ShardedParam

_WORTH_ONEDNN = 2**23  # Multiplications. Below this, its overhead for each call outweighs it.
_BAND = 2**21  # oneDNN cannot add in place, so it makes this many elements at a time.


def matmul(
    left: Tensor, right: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """left @ right + bias, for matrices, without a graph."""
    if left.is_cpu and _suits_onednn(left, right):
        result = torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
        return result if out is None else out.copy_(result)
    if bias is None:
        return torch.mm(left, right, out=out)
    return torch.addmm(bias, left, right, out=out)


def accumulate_matmul(target: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add left @ right to `target`, as the matmul's last step."""
    if left.is_cpu and _suits_onednn(left, right):
        return target.add_(matmul(left, right))
    return target.addmm_(left, right)


def accumulate_wgrad(sharded: ShardedParam, left: Tensor, right: Tensor) -> None:
    """Add left @ right to the fp32 `main_grad`, with no temporary where the device allows."""
    left, right = left.detach(), right.detach()  # If deferred, they must not keep a graph alive.
    sharded.write(functools.partial(write_wgrad, left, right))


def write_wgrad(left: Tensor, right: Tensor, target: Tensor, written: bool) -> None:
    """Add left @ right to the fp32 `target` if that is `written`, and else replace it."""
    if (left.is_cuda or left.is_meta) and left.dtype != target.dtype:
        torch.addmm(target, left, right, target.dtype, beta=int(written), out=target)
        return
    rows, columns = left.float(), right.float()
    if not (rows.is_cpu and _suits_onednn(rows, columns)):
        target.addmm_(rows, columns, beta=int(written))
        return
    height = max(256, _BAND // target.shape[1])
    for band, its_rows in zip(target.split(height), rows.split(height), strict=True):
        (band.add_ if written else band.copy_)(matmul(its_rows, columns))


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    """For tensors on the CPU. Callers ask that first, which spares a GPU's host the call."""
    return (
        left.dtype == torch.float32
        and left.shape[0] * right.numel() >= _WORTH_ONEDNN
        and _mkl_lags()
    )


@functools.cache
def _mkl_lags() -> bool:
    """On AMD's CPUs with AVX-512, MKL runs at half of oneDNN's speed.

    This goes by the model and not by a clock, so that a machine always gives the same bits.
    """
    about = Path("/proc/cpuinfo")
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and about.exists()
        and "AuthenticAMD" in about.read_text()
    )
