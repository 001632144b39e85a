"""Bias + GELU, SwiGLU and GeGLU in PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from megazero.kernels.bias import add_bias
from megazero.kernels.interface import GeluForm

QUICK_GELU_SLOPE = 1.702
_APPROXIMATE = {"tanh": "tanh", "exact": "none"}


def bias_gelu(x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    return F.gelu(add_bias(x, bias), approximate="tanh" if tanh else "none")


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def geglu(x: Tensor, form: GeluForm) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    if form == "quick":
        return gate * (QUICK_GELU_SLOPE * gate).sigmoid() * up
    return F.gelu(gate, approximate=_APPROXIMATE[form]) * up
