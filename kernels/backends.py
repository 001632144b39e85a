"""The implementations that each backend offers."""

from megazero.kernels import activation, attention, cross_entropy, dropout, norm, optimizer, rope
from megazero.kernels.interface import Kernels


def torch_kernels() -> Kernels:
    """Plain PyTorch: the reference for the others, and the fast path on the CPU."""
    return Kernels(
        attention=attention.attention,
        norm=norm.norm,
        add_norm=norm.add_norm,
        bias_dropout_add=dropout.bias_dropout_add,
        bias_gelu=activation.bias_gelu,
        swiglu=activation.swiglu,
        rope=rope.rope,
        logit_statistics=cross_entropy.logit_statistics,
        logit_gradients=cross_entropy.logit_gradients,
        sum_squares=optimizer.sum_squares,
        adamw=optimizer.adamw,
    )


def triton_kernels() -> Kernels:
    """Compiled on a GPU, and interpreted on the CPU."""
    from megazero.kernels import (
        activation_triton,
        attention_triton,
        cross_entropy_triton,
        dropout_triton,
        norm_triton,
        optimizer_triton,
        rope_triton,
    )

    return Kernels(
        attention=attention_triton.attention,
        norm=norm_triton.norm,
        add_norm=norm_triton.add_norm,
        bias_dropout_add=dropout_triton.bias_dropout_add,
        bias_gelu=activation_triton.bias_gelu,
        swiglu=activation_triton.swiglu,
        rope=rope_triton.rope,
        logit_statistics=cross_entropy_triton.logit_statistics,
        logit_gradients=cross_entropy_triton.logit_gradients,
        sum_squares=optimizer_triton.sum_squares,
        adamw=optimizer_triton.adamw,
    )
