"""A parallel linear as one node of the graph, in eager mode and under torch.compile.

Its backward adds the weight's gradient straight into the flat buffer and communicates meanwhile.
The compiler cannot trace that, so it is given two opaque operators and a handle to the layer.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from megazero.kernels.matmul import accumulate_matmul
from megazero.sharding.parameter import ShardedParam
from megazero.tensor_parallel.fp8 import Fp8Linear, Fp8Matmuls
from megazero.tensor_parallel.lora import Adapter

# An operator's arguments cannot be Python objects, so it looks the layer up by its id.
_layers: weakref.WeakValueDictionary[int, "ParallelLinear"] = weakref.WeakValueDictionary()


class ParallelLinear(nn.Module):
    splits_output: bool | None  # False if its input is split, and None if nothing is.

    def __init__(self, sharded_params: list[ShardedParam]) -> None:
        super().__init__()
        self.sharded_params = sharded_params
        self.lora: Adapter | None = None  # With one, the linear's own parameters are frozen.
        self.fp8: Fp8Matmuls | None = None  # They take the place of its own matmuls.
        _layers[id(self)] = self
        # A tensor, as an int would be a constant of the graph and compile each layer anew.
        self._handle = torch.tensor(id(self), device="cpu")

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, seeds: Tensor | None
    ) -> Tensor:
        raise NotImplementedError

    def matmul_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, biased: bool, seeds: Tensor | None
    ) -> Tensor:
        """Return the gradient of x, and add those of the parameters to their `main_grad`."""
        raise NotImplementedError

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, seeds: Tensor | None
    ) -> Tensor:
        """`matmul`, differentiably. `rows` is how many rows it gives.

        A `bias` that is detached is added, and its gradient is left to the caller. `seeds` are
        for the adapter's dropout.
        """
        if torch.compiler.is_compiling():
            return _compiled_linear(x, weight, bias, self._handle, rows, seeds)
        if self.fp8 is not None:
            keep = torch.is_grad_enabled() and weight.requires_grad
            return Fp8Linear.apply(x, weight, bias, self, keep)
        return _EagerLinear.apply(x, weight, bias, self, seeds)


class _EagerLinear(torch.autograd.Function):
    """Spares eager mode the dispatch of a custom operator."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: ParallelLinear,
        seeds: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer, ctx.biased, ctx.seeds = layer, ctx.needs_input_grad[2], seeds
        return layer.matmul(x, weight, bias, seeds)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = ctx.layer.matmul_backward(grad, x, weight, ctx.biased, ctx.seeds)
        return grad_x, None, None, None, None


class AccumulatingLinear(torch.autograd.Function):
    """target += x @ weight.T, for a layer that is alone in its group."""

    @staticmethod
    def forward(
        ctx: Any,
        target: Tensor,
        x: Tensor,
        weight: Tensor,
        layer: ParallelLinear,
        seeds: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.mark_dirty(target)
        ctx.layer, ctx.seeds = layer, seeds
        accumulate_matmul(target, x, weight.T)
        return target if layer.lora is None else layer.lora.add_output(target, x, seeds)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return grad, ctx.layer.matmul_backward(grad, x, weight, False, ctx.seeds), None, None, None


@torch.library.custom_op("megazero::linear", mutates_args=())
def _compiled_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, handle: Tensor, rows: int, seeds: Tensor | None
) -> Tensor:
    layer = _layers[int(handle)]
    if layer.fp8 is not None:
        return layer.fp8.forward(x, weight, bias, keep=False)[0]
    return layer.matmul(x, weight, bias, seeds)


@torch.library.custom_op("megazero::linear_backward", mutates_args=())
def _compiled_backward(
    grad: Tensor, x: Tensor, weight: Tensor, handle: Tensor, seeds: Tensor | None, biased: bool
) -> Tensor:
    layer = _layers[int(handle)]
    if layer.sharded_params[0].deferred is not None:
        grad, x = grad.clone(), x.clone()  # Compiled code reuses these as soon as we return.
    if layer.fp8 is not None:
        return layer.fp8.backward(grad, x, weight, biased)
    return layer.matmul_backward(grad, x, weight, biased, seeds)


@_compiled_linear.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Tensor | None, handle: Tensor, rows: int, seeds: Tensor | None
) -> Tensor:
    return x.new_empty((rows, weight.shape[0]))


@_compiled_backward.register_fake
def _(grad: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, handle, _, seeds = inputs
    ctx.save_for_backward(x, weight, handle, seeds)
    ctx.biased = bias is not None and bias.requires_grad


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _compiled_backward(grad, *ctx.saved_tensors, ctx.biased), None, None, None, None, None


_compiled_linear.register_autograd(_differentiate, setup_context=_save)
