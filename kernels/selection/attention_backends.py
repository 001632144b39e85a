"""The backends that offer attention alone, and the runs that each can serve."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch

from megazero.kernels import attention, attention_flash
from megazero.kernels.selection.backends import Backend
from megazero.kernels.selection.workload import Workload


def attention_backends(workload: Workload, capability: int) -> dict[str, Callable[[], Backend]]:
    """`capability` is an NVIDIA card's major one, such as 9 for an H100, or 0 for any other card.

    Checkpoints store these names.
    """
    if workload.model is None:
        return {}
    size, packed = workload.model.head_size, workload.document_masks
    no_dropout = workload.model.attention_dropout == 0  # No other library has our masks.
    capped = workload.model.attention_softcap is not None
    masked = packed or any(workload.windows)  # In some layer.
    unmasked = not packed and None in workload.windows
    tensor_cores = capability >= 8 and workload.dtype != torch.float32
    fused = tensor_cores and size % 8 == 0 and size <= 256
    flash = fused and no_dropout
    suited = {
        "triton-tma": fused and capability >= 9,
        "flash-attn-3": flash and capability == 9 and attention_flash.is_installed("flash-attn-3"),
        "flash-attn-2": flash and attention_flash.is_installed("flash-attn-2"),
        "varlen": flash and masked and not capped,  # Without a mask, `torch` runs the same kernel.
        "flex": no_dropout and (masked or capped) and size >= 16,
        "cudnn": flash and unmasked and not (capped or workload.has_past),  # Or a dense mask.
    }
    others = {"triton-tma": tma_backend, "flex": flex_backend, "cudnn": cudnn_backend}
    return {
        name: others.get(name, functools.partial(flash_backend, name))
        for name in suited
        if suited[name]
    }


def tma_backend() -> Backend:
    import triton

    from megazero.kernels import attention_triton

    with_tma = functools.partial(attention_triton.attention, tma=True)
    return Backend({"attention": with_tma}, triton.__version__)


def flash_backend(name: str) -> Backend:
    attention_flash.library(name)  # A broken installation fails here, and the run says so.
    built = ""
    if name in attention_flash.EXTENSIONS:  # Builds from source share a version number.
        built = str(Path(str(attention_flash.extension(name).__file__)).stat().st_mtime)
    return Backend({"attention": functools.partial(attention_flash.attention, name)}, built)


def flex_backend() -> Backend:
    import triton

    from megazero.kernels import attention_flex

    return Backend({"attention": attention_flex.attention}, triton.__version__)


def cudnn_backend() -> Backend:
    return Backend({"attention": attention.cudnn_attention})
