"""Bias + GELU and SwiGLU in PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from megazero.kernels.bias import add_bias


def bias_gelu(x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    return F.gelu(add_bias(x, bias), approximate="tanh" if tanh else "none")


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up
