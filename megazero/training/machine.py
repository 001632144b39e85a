"""Settings of this process, and what it can tell about its memory."""

import ctypes
import os
import platform
import resource
import sys

import torch

from megazero import __version__

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def set_deterministic_env() -> None:
    """Call before any group is made: NCCL reads its setting then."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")


def turn_off_tf32() -> None:
    """PyTorch may have read TORCH_ALLOW_TF32_CUBLAS_OVERRIDE before the command unset it."""
    torch.set_float32_matmul_precision("highest")


def prepare_process(device: torch.device, deterministic: bool, bit_exact: bool = False) -> None:
    turn_off_tf32()
    if bit_exact:  # A CPU's sums follow its threads, of which each layout has another number.
        torch.set_num_threads(1)
    if deterministic:
        torch.use_deterministic_algorithms(True)
        # Nothing reads memory that it has not written, and filling it all would cost a pass.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # PyTorch caches no CPU memory. glibc would hand each large tensor back to the kernel, and
        # take a page fault for every 4 KiB of the next.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def describe_platform(device: torch.device) -> str:
    """What a --bit-exact run's bits depend on."""
    if device.type == "cuda":
        card = torch.cuda.get_device_name(device)
    else:
        card = f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
    return f"{card}, torch {torch.__version__} and megazero {__version__}"


def peak_memory_bytes(device: torch.device) -> int:
    """The allocator's peak on a GPU, and the resident size's on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
