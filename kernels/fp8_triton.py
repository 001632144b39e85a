"""The cast to FP8 in Triton. One read of a tile gives the matrix and its transpose."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megazero.kernels import fp8 as reference
from megazero.kernels.interface import Scaling
from megazero.kernels.launch import ceil_div, dense, launch, load_wide, program

TILE = tl.constexpr(reference.TILE)
MAGNITUDE, INFINITY = tl.constexpr(reference.MAGNITUDE), tl.constexpr(reference.INFINITY)
NAN, NAN_EXPONENT = tl.constexpr(reference.NAN), tl.constexpr(reference.NAN_EXPONENT)
ABOVE_LARGEST = tl.constexpr(reference.ABOVE_LARGEST)
TOP_EXPONENT = tl.constexpr(reference.TOP_EXPONENT)


@triton.jit
def _power_of_two(exponents: tl.tensor, finite: tl.tensor) -> tl.tensor:
    return tl.where(finite, exponents << 23, NAN).to(tl.float32, bitcast=True)


@triton.jit
def _write_tile(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    BLOCK: tl.constexpr,
    SQUARE: tl.constexpr,
) -> None:
    """`down` and `across` count tiles. kernels/fp8.py has the scales' layouts."""
    blocks = tl.reshape(x.to(tl.float32), (TILE, TILE // BLOCK, BLOCK))
    largest = tl.max(blocks.to(tl.int32, bitcast=True) & MAGNITUDE, 2)
    if SQUARE:
        largest = tl.maximum(largest, tl.max(largest))
    finite = largest < INFINITY
    exponents = tl.maximum(((largest + ABOVE_LARGEST) >> 23) - TOP_EXPONENT, 1)
    scaled = tl.reshape(blocks * _power_of_two(254 - exponents, finite)[:, :, None], (TILE, TILE))
    rounded = scaled.to(tl.float8e4nv)
    within, tiles = tl.arange(0, TILE)[:, None], tl.cdiv(inner, TILE)
    row, column = down * TILE + within, across * TILE + tl.arange(0, TILE)[None, :]
    exists = (row < rows) & (column < inner)
    tl.store(values + row * inner + column, rounded.to(tl.uint8, bitcast=True), exists)
    if SQUARE:
        place = down * (tl.cdiv(tiles, 4) * 4) + across + within
        tl.store(scales + place, _power_of_two(exponents, finite), within == 0)
    elif BLOCK == TILE:
        tl.store(scales + across * rows + row, _power_of_two(exponents, finite), row < rows)
    else:
        place = within % 32 * 16 + within // 32 * 4 + tl.arange(0, 4)[None, :]
        stored = tl.where(finite, exponents, NAN_EXPONENT).to(tl.uint8)
        tl.store(scales + (down * tiles + across) * 512 + place, stored)


@triton.jit
def _cast(
    source: tl.tensor,
    plain: tl.tensor,
    plain_scales: tl.tensor,
    transposed: tl.tensor,
    transposed_scales: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    SQUARE: tl.constexpr,
) -> None:
    down, across = program() // tl.cdiv(width, TILE), program() % tl.cdiv(width, TILE)
    row = down * TILE + tl.arange(0, TILE)[:, None]
    column = across * TILE + tl.arange(0, TILE)[None, :]
    x = tl.load(source + row * width + column, (row < rows) & (column < width), other=0.0)
    if plain is not None:
        _write_tile(x, plain, plain_scales, down, across, rows, width, BLOCK, SQUARE)
    if transposed is not None:
        x = tl.trans(x)
        _write_tile(x, transposed, transposed_scales, across, down, width, rows, BLOCK, SQUARE)


@triton.jit
def _swiglu_cast(
    source: tl.tensor,
    grad: tl.tensor,
    plain: tl.tensor,
    plain_scales: tl.tensor,
    transposed: tl.tensor,
    transposed_scales: tl.tensor,
    rows: tl.tensor,
    half: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """In backward, neighbours take the gate's tile and up's, so that one read serves both."""
    halves: tl.constexpr = 1 if grad is None else 2
    second, tiles = program() % halves, half // TILE
    down, across = program() // halves // tiles, program() // halves % tiles
    row = down * TILE + tl.arange(0, TILE)[:, None]
    column = across * TILE + tl.arange(0, TILE)[None, :]
    gates = source + 2 * row * half + column
    gate = load_wide(gates, row < rows)
    opening = tl.sigmoid(gate)
    if grad is None:
        y = gate * opening * load_wide(gates + half, row < rows)
    else:
        passed = load_wide(grad + row * half + column, row < rows) * opening
        if second == 0:
            y = passed * load_wide(gates + half, row < rows) * (1 + gate * (1 - opening))
        else:
            y = passed * gate
    x = y.to(source.dtype.element_ty)  # As the kernels that run apart would store it.
    across, width = across + second * tiles, halves * half
    _write_tile(x, plain, plain_scales, down, across, rows, width, BLOCK, False)
    if transposed is not None:
        x = tl.trans(x)
        _write_tile(x, transposed, transposed_scales, across, down, width, rows, BLOCK, False)


def _buffers(like: Tensor, rows: int, inner: int, scaling: Scaling) -> tuple[Tensor, Tensor]:
    down, across = ceil_div(rows, TILE.value), ceil_div(inner, TILE.value)
    values = like.new_empty((rows, inner), dtype=torch.uint8)
    if scaling == "1x128":
        return values, like.new_empty((across, rows), dtype=torch.float32)
    if scaling == "1x32":
        return values, values.new_empty((down, across, 32, 4, 4))
    make = like.new_zeros if across % 4 else like.new_empty
    return values, make((down, across + -across % 4), dtype=torch.float32)


def fp8_cast(x: Tensor, scaling: Scaling, plain: bool, transposed: bool) -> tuple[Tensor, ...]:
    rows, width = x.shape
    first = _buffers(x, rows, width, scaling) if plain else (None, None)
    second = _buffers(x, width, rows, scaling) if transposed else (None, None)
    launch(
        _cast,
        x.device,
        ceil_div(rows, TILE.value) * ceil_div(width, TILE.value),
        *(x.contiguous(), *first, *second, rows, width),
        BLOCK=32 if scaling == "1x32" else TILE.value,
        SQUARE=scaling == "128x128",
        num_warps=8,
    )
    return tuple(result for result in (*first, *second) if result is not None)


def swiglu_fp8_cast(
    x: Tensor, grad: Tensor | None, scaling: Scaling, transposed: bool
) -> tuple[Tensor, ...]:
    rows, half = x.shape[0], x.shape[1] // 2
    width = half if grad is None else 2 * half
    first = _buffers(x, rows, width, scaling)
    second = _buffers(x, width, rows, scaling) if transposed else (None, None)
    launch(
        _swiglu_cast,
        x.device,
        ceil_div(rows, TILE.value) * width // TILE.value,
        *(*dense(x, grad), *first, *second, rows, half),
        BLOCK=32 if scaling == "1x32" else TILE.value,
        num_warps=16,
    )
    return tuple(result for result in (*first, *second) if result is not None)
