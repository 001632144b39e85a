"""RMSNorm and LayerNorm in PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megazero.kernels.bias import add_bias, widen
from megazero.kernels.interface import Norm


class _CpuRmsNorm(torch.autograd.Function):
    """On the CPU PyTorch has no fused RMSNorm, but LayerNorm's backward nearly is one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = torch.rsqrt(length.square() / x.shape[-1] + epsilon)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        # Put back what LayerNorm takes off for the mean, which RMSNorm does not subtract.
        through_mean = (grad @ weight).unsqueeze(-1) * (scale / x.shape[-1])
        return grad_x.add_(through_mean), grad_weight, None


class _GainGradients(torch.autograd.Function):
    """Passes a norm's result on, and computes its parameters' gradients in fp32."""

    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        rms: bool,
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.epsilon, ctx.rms, ctx.biased = epsilon, rms, bias is not None
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        rows = grad.reshape(-1, x.shape[-1])
        x = x.reshape(rows.shape).float()
        if ctx.rms:
            x = F.rms_norm(x, x.shape[1:], None, ctx.epsilon)
        else:
            x = F.layer_norm(x, x.shape[1:], None, None, ctx.epsilon)
        grad_bias = rows.sum(0, dtype=torch.float32) if ctx.biased else None
        return grad, None, x.mul_(rows).sum(0), grad_bias, None, None


def library_norm(
    fused: Norm, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool
) -> Tensor:
    """A norm by `fused`, which takes its parameters, and gives their gradients, in x's type."""
    if x.dtype.itemsize > 2:
        return fused(x, widen(weight), None if bias is None else widen(bias), epsilon, rms)
    constant_bias = None if bias is None else bias.detach().to(x.dtype)
    y = fused(x, weight.detach().to(x.dtype), constant_bias, epsilon, rms)
    return _GainGradients.apply(y, x.detach(), weight, bias, epsilon, rms)


def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool) -> Tensor:
    # A GPU's RMSNorm is one kernel that saves what LayerNorm's does. A dry run must count that.
    if not rms or x.is_meta:
        return F.layer_norm(x, weight.shape, weight, bias, epsilon)
    if x.is_cpu and not torch.compiler.is_compiling():
        y = _CpuRmsNorm.apply(x, weight, epsilon)
    else:
        y = F.rms_norm(x, weight.shape, weight, epsilon)
    return y if bias is None else y + bias


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool) -> Tensor:
    if x.is_cpu and x.dtype.itemsize == 2:  # The CPU's kernels would sum in 16 bits.
        return library_norm(_fused, x.float(), weight, bias, epsilon, rms).to(x.dtype)
    return library_norm(_fused, x, weight, bias, epsilon, rms)


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    rms: bool,
    next_bias: Tensor | None,
    copy: bool,
    *,
    norm: Norm = norm,
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    stream = total.clone() if copy and next_bias is None else add_bias(total, next_bias)
    return norm(total, weight, bias, epsilon, rms), stream
