"""deepspeed.get_accelerator(): torch.cuda where there is a GPU, and torch.cpu where not."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megazero.compat.comm import get_local_rank
from megazero.training.machine import peak_memory_bytes

# Calls that torch.cuda has under the same name, and what stands for those that torch.cpu lacks.
_ON_THE_CPU: dict[str, Callable[..., Any]] = {
    "manual_seed": torch.manual_seed,
    "manual_seed_all": torch.manual_seed,
    "initial_seed": torch.initial_seed,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "default_stream": torch.cpu.current_stream,
    "current_device": get_local_rank,
    "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    "is_bf16_supported": lambda: True,
    "memory_stats": lambda device=None: {},
    # A CPU has no allocator to ask, so all of these give the process's peak.
    **dict.fromkeys(
        ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
        lambda device=None: peak_memory_bytes(torch.device("cpu")),
    ),
    **dict.fromkeys(
        ("empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated"),
        lambda device=None: None,
    ),
}
_ON_BOTH = (
    "is_available",
    "set_device",
    "synchronize",
    "current_stream",
    "stream",
    "Stream",
    "Event",
)


class Accelerator:
    def __init__(self) -> None:
        self._on_gpu = torch.cuda.device_count() > 0  # Counting does not start CUDA.
        self._name = "cuda" if self._on_gpu else "cpu"

    def __getattr__(self, name: str) -> Any:
        if name in _ON_THE_CPU:
            return getattr(torch.cuda, name) if self._on_gpu else _ON_THE_CPU[name]
        if name in _ON_BOTH:
            return getattr(torch.get_device_module(self._name), name)
        raise AttributeError(
            f"megazero stands in for DeepSpeed, and its accelerator has no {name}; use torch.cuda"
        )

    def device_name(self, device_index: int | str | None = None) -> str:
        return f"cuda:{device_index}" if self._on_gpu and device_index is not None else self._name

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "nccl" if self._on_gpu else "gloo"

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [
            torch.float32,
            torch.float16,
            *([torch.bfloat16] if self.is_bf16_supported() else []),
        ]

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._name

    def pin_memory(self, tensor: Tensor, align_bytes: int = 1) -> Tensor:
        return tensor.pin_memory() if self._on_gpu else tensor

    def total_memory(self, device_index: int | None = None) -> int:
        if self._on_gpu:
            return torch.cuda.get_device_properties(device_index).total_memory
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def range_push(self, msg: str) -> None:
        if self._on_gpu:
            torch.cuda.nvtx.range_push(msg)

    def range_pop(self) -> None:
        if self._on_gpu:
            torch.cuda.nvtx.range_pop()


get_accelerator = functools.cache(Accelerator)
