"""Products with a weight: the device's BLAS, unless PyTorch has a faster library for this CPU."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from megazero.sharding.slot import Slot

_WORTH_ONEDNN = 2**23  # Multiplications. Below this, its overhead for each call outweighs it.


def multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, for matrices, without a graph."""
    if _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return left @ right if bias is None else torch.addmm(bias, left, right)


def add_product(slot: Slot, left: Tensor, right: Tensor) -> None:
    """Add left @ right to the slot's fp32 gradient, with no temporary where the device allows."""

    def add(target: Tensor, written: bool) -> None:
        if left.is_cuda and left.dtype != target.dtype:
            torch.addmm(target, left, right, target.dtype, beta=int(written), out=target)
            return
        wide = left.float(), right.float()
        if _suits_onednn(*wide):
            (target.add_ if written else target.copy_)(multiply(*wide))
        else:
            target.addmm_(*wide, beta=int(written))

    slot.write(add)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        left.is_cpu
        and left.dtype == torch.float32
        and len(left) * right.numel() >= _WORTH_ONEDNN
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
