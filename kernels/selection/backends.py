"""The implementations that each backend offers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megazero.kernels import (
    activation,
    apex,
    attention,
    cross_entropy,
    dropout,
    fixed_point,
    fp8,
    norm,
    optimizer,
    rope,
)
from megazero.kernels.interface import Kernels


@dataclass(frozen=True)
class Backend:
    implementations: Mapping[str, Callable[..., Any]]  # By their fields in `Kernels`.
    version: str = ""  # What, besides PyTorch and this package, its results depend on.


def torch_kernels() -> Kernels:
    """Plain PyTorch: the reference for the others, and the fast path on the CPU."""
    return Kernels(
        attention=attention.attention,
        norm=norm.norm,
        add_norm=norm.add_norm,
        bias_dropout_add=dropout.bias_dropout_add,
        bias_gelu=activation.bias_gelu,
        swiglu=activation.swiglu,
        geglu=activation.geglu,
        rope=rope.rope,
        split_qkv=rope.split_qkv,
        logit_statistics=cross_entropy.logit_statistics,
        logit_gradients=cross_entropy.logit_gradients,
        fp8_cast=fp8.fp8_cast,
        swiglu_fp8_cast=fp8.swiglu_fp8_cast,
        add_fixed_point=fixed_point.add_fixed_point,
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
        fixed_point_triton,
        fp8_triton,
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
        geglu=activation_triton.geglu,
        rope=rope_triton.rope,
        split_qkv=rope_triton.split_qkv,
        logit_statistics=cross_entropy_triton.logit_statistics,
        logit_gradients=cross_entropy_triton.logit_gradients,
        fp8_cast=fp8_triton.fp8_cast,
        swiglu_fp8_cast=fp8_triton.swiglu_fp8_cast,
        add_fixed_point=fixed_point_triton.add_fixed_point,
        sum_squares=optimizer_triton.sum_squares,
        adamw=optimizer_triton.adamw,
    )


def torch_backend() -> Backend:
    return Backend(vars(torch_kernels()))


def triton_backend() -> Backend:
    import triton

    return Backend(vars(triton_kernels()), triton.__version__)


def apex_backend() -> Backend:
    if not apex.is_installed():
        raise ImportError(
            "NVIDIA's apex is not installed with its CUDA extensions; build it from "
            "github.com/NVIDIA/apex (the apex on PyPI is an unrelated package)"
        )
    loaded = apex.Apex()
    built = [Path(file).stat().st_mtime for file in loaded.files]  # Its version is always 0.1.
    offered = {name: getattr(loaded, name) for name in ("norm", "add_norm", "adamw")}
    return Backend(offered, str(built))
