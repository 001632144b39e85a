"""Biases and gains in PyTorch, with fp32 gradients.

Left to autograd, the gradient of a 16-bit vector would be rounded to 16 bits after its sum over
the tokens, and so depend on how the tokens are divided among ranks and micro-batches.
"""

from typing import Any

import torch
from torch import Tensor


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor) -> Tensor:
        return vector.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _BiasGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, add: bool) -> Tensor:
        ctx.width = len(bias)
        return x + bias.to(x.dtype) if add else x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        wide = torch.promote_types(grad.dtype, torch.float32)
        return grad, grad.reshape(-1, ctx.width).sum(0, dtype=wide), None


def widen(vector: Tensor) -> Tensor:
    """As `float()`, which would round the gradient on its way back."""
    return _Widen.apply(vector) if vector.dtype.itemsize == 2 else vector


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    return _BiasGradient.apply(x, bias, True) if x.dtype.itemsize == 2 else x + bias


def with_bias_gradient(x: Tensor, bias: Tensor | None) -> Tensor:
    """`x`, to which a matmul has already added `bias` outside the graph."""
    return x if bias is None else _BiasGradient.apply(x, bias, False)
