"""What the Triton kernels share: launching, and the tiling of elementwise work."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Tall enough that a bias gradient's partial sums are a small share of the traffic.
TILE_ROWS = tl.constexpr(32)
TILE_COLUMNS = tl.constexpr(128)


def launch(kernel: Any, device: torch.device, programs: int, *args: Any, **options: Any) -> None:
    """Grids have one axis, as CUDA limits the others to 65,535."""
    if programs == 0 or device.type == "meta":
        return
    options["enable_fp_fusion"] = True  # Triton 3.10 stops fusing multiplies and adds by default.
    if device.type == "cpu":
        from megazero.kernels import interpreter

        interpreter.run(kernel, programs, *args, **options)
    elif device.index == torch.accelerator.current_device_index():
        kernel[(programs,)](*args, **options)
    else:
        with torch.cuda.device(device):
            kernel[(programs,)](*args, **options)
    # Triton compares each global constant with its compiled value on every launch, which costs
    # more than the rest of the launch. Ours never change.
    kernel.used_global_vals = {}


def ceil_div(a: int, b: int) -> int:
    """Triton's own goes through a wrapper that costs the host several calls."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


def unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def strided(*tensors: Tensor) -> tuple[tuple[Any, ...], ...]:
    """Each tensor with all its strides but the last, which must be 1."""
    arguments: tuple[tuple[Any, ...], ...] = ()
    for x in tensors:
        if (strides := x.stride())[-1] != 1:
            x = x.contiguous()
            strides = x.stride()
        arguments += ((x, *strides[:-1]),)
    return arguments


def rows_and_width(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def launch_tiles(kernel: Any, like: Tensor, *args: Any, **options: Any) -> None:
    """One program for each tile of `like`, whose rows and width are the first two arguments."""
    rows, width = rows_and_width(like)
    tiles = ceil_div(rows, TILE_ROWS.value) * ceil_div(width, TILE_COLUMNS.value)
    launch(kernel, like.device, tiles, rows, width, *args, num_warps=8, **options)


def column_sums_for(x: Tensor) -> Tensor:
    """Room for what `store_column_sums` writes. Summing it takes no atomics, and so repeats."""
    rows, width = rows_and_width(x)
    return x.new_empty((ceil_div(rows, TILE_ROWS.value), width), dtype=torch.float32)


@triton.jit
def program() -> tl.tensor:
    """Every offset derives from this, and so has 64 bits."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def tile(rows: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows and columns, shaped to broadcast, and which elements exist."""
    across = tl.cdiv(width, TILE_COLUMNS)
    row = program() // across * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = program() % across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def store_column_sums(sums: tl.tensor, x: tl.tensor, column: tl.tensor, width: tl.tensor) -> None:
    band = program() // tl.cdiv(width, TILE_COLUMNS)
    tl.store(sums + band * width + column, tl.sum(x, 0)[None, :], column < width)
