"""Compile for a chip that is not here, through the real launchers and Triton's own specializing."""

import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from megazero.kernels import attention_tiles, interpreter


class Target(NamedTuple):
    triton: GPUTarget
    chip: attention_tiles.Chip
    shared_kib: int
    tensor_core_instruction: str


TARGETS = {
    # An A100 has 163 KiB, but its tiles also serve the cards that have 99.
    "sm_80": Target(GPUTarget("cuda", 80, 32), "small", 99, "mma.sync"),
    "sm_90": Target(GPUTarget("cuda", 90, 32), "large", 227, "wgmma.mma_async"),
    "sm_100": Target(GPUTarget("cuda", 100, 32), "large", 227, "tcgen05.mma"),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), "amd", 64, "v_mfma"),
}
TUNED_ARCH = 90  # Elsewhere registers are not counted, and ptxas need not optimize.


class Compiled(NamedTuple):
    name: str
    shared_bytes: int
    tensor_memory_columns: int
    threads: int
    assembly: str
    registers: int | None  # These two are read for sm_90 only.
    stack_bytes: int | None


def _describe(kernel, target):
    registers = stack = None
    if target.arch == TUNED_ARCH:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.check_output(command, text=True, timeout=60)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    metadata = kernel.metadata
    return Compiled(
        kernel.name,
        metadata.shared,
        getattr(metadata, "tmem_size", None) or 0,
        metadata.num_warps * target.warp_size,
        kernel.asm.get("ptx") or kernel.asm["amdgcn"],
        registers,
        stack,
    )


def compile_launches(target_name, function):
    """What `function` would launch on that target. It gets CPU tensors, and nothing runs."""
    target, compiled = TARGETS[target_name], []
    driver = SimpleNamespace(
        get_current_device=lambda: target_name,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target.triton,
    )

    def compile_only(kernel: JITFunction, programs, *args, **options):
        binary = kernel.run(*args, grid=(programs,), warmup=True, **options)
        compiled.append(_describe(binary, target.triton))

    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(interpreter, "run", compile_only),
        patch.object(attention_tiles, "chip_of", lambda device: target.chip),
        triton.knobs.nvidia.scope(),
        triton.knobs.compilation.scope(),
    ):
        if target.triton.arch != TUNED_ARCH:
            triton.knobs.nvidia.disable_ptxas_opt = True
            triton.knobs.compilation.disable_line_info = True
        function()
    return compiled
