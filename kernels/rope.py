"""Rotary position embeddings, and the split of a fused QKV projection, in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from megazero.kernels.bias import with_bias_gradient


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    axis = -1 if interleaved else -2
    paired = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs))
    first, second = paired.unbind(axis)
    # The fp32 tables promote the products, so the result is rounded once.
    halves = (first * cos).addcmul_(second, -sin), (second * cos).addcmul_(first, sin)
    # Compiled by torch 2.11, a Function whose last step returns its own input gets a zero gradient.
    rotated = torch.stack(halves, axis).flatten(-2).to(x.dtype, copy=torch.compiler.is_compiling())
    return rotated if 2 * pairs == x.shape[-1] else torch.cat([rotated, x[..., 2 * pairs :]], -1)


class _Rope(torch.autograd.Function):
    """The gradient is the opposite rotation, in half the passes that autograd would take."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotate(x, cos, sin, interleaved)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, -sin, ctx.interleaved), None, None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return _Rope.apply(x, cos, sin, interleaved)


def split_heads(qkv: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = qkv.split_with_sizes([qkv.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
    return query, key, value


def split_qkv(
    qkv: Tensor,
    kv_heads: int,
    bias: Tensor | None,
    rotary: tuple[Tensor, Tensor] | None,
    interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = split_heads(with_bias_gradient(qkv, bias), kv_heads)
    if rotary is None:
        return query, key, value
    return rope(query, *rotary, interleaved), rope(key, *rotary, interleaved), value.clone()
