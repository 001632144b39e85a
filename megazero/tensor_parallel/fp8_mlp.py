"""A SwiGLU MLP in FP8 as one node of the graph, so that the activation is fused with its casts.

The activation and its input's gradient are a block's widest tensors, and matmuls are all that read
them. Here they are written only in FP8.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megazero.kernels.fp8 import as_quantized
from megazero.kernels.interface import SwigluFp8Cast
from megazero.tensor_parallel.fp8 import Forms, Fp8Matmuls, restore, save


@dataclass(frozen=True)
class Fp8Mlp:
    """Neither linear has a bias, and both are trained with FP8 weight gradients."""

    up: Fp8Matmuls
    down: Fp8Matmuls
    cast: SwigluFp8Cast

    def __call__(self, x: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
        return _Fp8Mlp.apply(x, up_weight, down_weight, self, torch.is_grad_enabled())

    def activation(self, joined: Tensor, grad: Tensor | None, keep: bool) -> Forms:
        """Or, given its gradient, that of `joined`."""
        scaling = self.up.scaling
        forms = as_quantized(self.cast(joined, grad, scaling, keep), scaling)
        return Forms(forms[0], forms[-1], joined.dtype)


class _Fp8Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up_weight: Tensor, down_weight: Tensor, mlp: Fp8Mlp, keep: bool
    ) -> Tensor:
        joined, kept_x = mlp.up.forward(x, up_weight, None, keep)
        y, hidden = mlp.down.reducing_forward(mlp.activation(joined, None, keep), down_weight, keep)
        ctx.mlp, ctx.split_params = mlp, [*mlp.up.sharded_params, *mlp.down.sharded_params]
        save(ctx, up_weight, down_weight, joined, kept_x, hidden)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mlp, (up_weight, down_weight, joined, kept_x, hidden) = ctx.mlp, restore(ctx)
        forms = mlp.activation(joined, mlp.down.backward(grad, hidden, down_weight, False), True)
        return mlp.up.column_backward(forms, kept_x, up_weight), None, None, None, None
