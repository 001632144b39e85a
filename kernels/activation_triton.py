"""Bias + GELU, SwiGLU and GeGLU in Triton. Each saves only its input."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megazero.kernels.activation import QUICK_GELU_SLOPE
from megazero.kernels.interface import GeluForm
from megazero.kernels.launch import (
    column_sums_for,
    dense,
    launch_tiles,
    load_wide,
    store_column_sums,
    tile,
)
from megazero.kernels.opaque import opaque

# (1 + tanh(u)) / 2 is sigmoid(2u), and GELU's 2u is LINEAR * x + CUBIC * x^3.
LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(LINEAR.value * 0.044715)
ROOT_HALF = tl.constexpr(math.sqrt(0.5))
NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
QUICK = tl.constexpr(QUICK_GELU_SLOPE)


@triton.jit
def _gelu_factor(z: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What GELU multiplies `z` by, and that factor's derivative."""
    if FORM == "tanh":
        factor = tl.sigmoid(z * (LINEAR + CUBIC * z * z))
        slope = factor * (1 - factor) * (LINEAR + 3 * CUBIC * z * z)
    elif FORM == "quick":
        factor = tl.sigmoid(z * QUICK)
        slope = factor * (1 - factor) * QUICK
    else:
        tl.static_assert(FORM == "exact", "GELU's form is tanh, exact or quick")
        factor = 0.5 + 0.5 * tl.erf(z * ROOT_HALF)
        slope = NORMAL_PEAK * tl.exp(-0.5 * z * z)
    return factor, slope


@triton.jit
def _bias_gelu(
    rows: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    column_sums: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """The value, or the input's gradient if `grad` is given."""
    row, column, inside = tile(rows, width)
    offsets = row * width + column
    z = load_wide(x + offsets, inside)
    if bias is not None:
        z += load_wide(bias + column, column < width)
    gate, slope = _gelu_factor(z, FORM)
    y = z * gate if grad is None else load_wide(grad + offsets, inside) * (gate + z * slope)
    tl.store(out + offsets, y, inside)
    if column_sums is not None:
        store_column_sums(column_sums, y, column, width)


@opaque("bias_gelu", lambda x, *_: x.new_empty(x.shape))
def _gelu_forward(x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    out, form = x.new_empty(x.shape), "tanh" if tanh else "exact"
    launch_tiles(_bias_gelu, x, *dense(x, bias), None, out, None, FORM=form)
    return out


def _gelu_gradient_buffers(x: Tensor, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0) if bias is None else column_sums_for(x)


@opaque("bias_gelu_backward", _gelu_gradient_buffers)
def _gelu_backward(
    x: Tensor, bias: Tensor | None, grad: Tensor, tanh: bool
) -> tuple[Tensor, Tensor]:
    grad_x, sums = _gelu_gradient_buffers(x, bias)
    inputs, form = dense(x, bias, grad), "tanh" if tanh else "exact"
    launch_tiles(_bias_gelu, x, *inputs, grad_x, None if bias is None else sums, FORM=form)
    return grad_x, sums


class _BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
        ctx.save_for_backward(x, bias)
        ctx.tanh = tanh
        return _gelu_forward(x, bias, tanh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, bias = ctx.saved_tensors
        grad_x, sums = _gelu_backward(x, bias, grad, ctx.tanh)
        return grad_x, None if bias is None else sums.sum(0), None


def bias_gelu(x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    return _BiasGelu.apply(x, bias, tanh)


@triton.jit
def _glu(
    rows: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """The value, or the input's gradient if `grad` is given. `x` is twice as wide as `width`."""
    row, column, inside = tile(rows, width)
    narrow, wide = row * width + column, 2 * row * width + column
    gate, up = load_wide(x + wide, inside), load_wide(x + wide + width, inside)
    if FORM == "silu":
        opening = tl.sigmoid(gate)
    else:
        opening, slope = _gelu_factor(gate, FORM)
    if grad is None:
        tl.store(out + narrow, gate * opening * up, inside)
    else:
        grad_out = load_wide(grad + narrow, inside)
        passed = grad_out * opening
        if FORM == "silu":
            tl.store(out + wide, passed * up * (1 + gate * (1 - opening)), inside)
        else:
            tl.store(out + wide, grad_out * up * (opening + gate * slope), inside)
        tl.store(out + wide + width, passed * gate, inside)


def _half_as_wide(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


@opaque("glu", _half_as_wide)
def _glu_forward(x: Tensor, form: str) -> Tensor:
    out = _half_as_wide(x)
    launch_tiles(_glu, out, x.contiguous(), None, out, FORM=form)
    return out


@opaque("glu_backward", lambda x, *_: x.new_empty(x.shape))
def _glu_backward(x: Tensor, grad: Tensor, form: str) -> Tensor:
    grad_x = x.new_empty(x.shape)
    launch_tiles(_glu, grad, x.contiguous(), grad.contiguous(), grad_x, FORM=form)
    return grad_x


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, form: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.form = form
        return _glu_forward(x, form)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return _glu_backward(x, grad, ctx.form), None


def swiglu(x: Tensor) -> Tensor:
    return _Glu.apply(x, "silu")


def geglu(x: Tensor, form: GeluForm) -> Tensor:
    return _Glu.apply(x, form)
