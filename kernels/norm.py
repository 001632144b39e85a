"""RMSNorm and LayerNorm in PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool) -> Tensor:
    dtype = x.dtype
    if x.is_cpu and dtype.itemsize == 2:
        x = x.float()  # The CPU kernel would sum the weight's gradient in 16 bits.
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if not rms:
        return F.layer_norm(x, weight.shape, weight, bias, epsilon).to(dtype)
    if x.is_cpu and not torch.compiler.is_compiling():
        y = _CpuRmsNorm.apply(x, weight, epsilon)
    else:
        y = F.rms_norm(x, weight.shape, weight, epsilon)
    return (y if bias is None else y + bias).to(dtype)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return norm(total, weight, bias, epsilon, rms), total
