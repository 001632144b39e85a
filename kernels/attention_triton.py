"""Flash attention in Triton: the launches and the gradient. The kernels are attention_programs."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megazero.errors import UsageError
from megazero.kernels import attention_tiles
from megazero.kernels.attention import checked
from megazero.kernels.attention_layout import aligned, gradient_buffer, gradient_parts, gradients
from megazero.kernels.attention_programs import attend, key_value_gradients, query_gradient
from megazero.kernels.documents import document_stops
from megazero.kernels.dropout import drop_threshold
from megazero.kernels.interface import AttentionOptions
from megazero.kernels.launch import ceil_div, dense, launch, next_power_of_2, strided
from megazero.kernels.opaque import opaque

LARGEST_HEAD = 256
# A group's query heads are shared out among programs until there are this many, to fill the chip.
ENOUGH_PROGRAMS = 512


class _Launch(NamedTuple):
    kernel: Any
    programs: int
    options: dict[str, Any]
    tma_tiles: list[list[int]] | None  # By argument, if TMA loads the inputs.

    def __call__(self, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], *args: Any) -> None:
        if self.tma_tiles is None:
            tensors = strided(*inputs, *outputs)
        else:
            tensors = (*map(_descriptor, inputs, self.tma_tiles), *strided(*outputs))
        launch(self.kernel, inputs[0].device, self.programs, *tensors, *args, **self.options)


class _Plan(NamedTuple):
    """All that follows from the shapes, so that a launch need not work it out again."""

    # The last arguments of each kernel: its numbers, the window and the soft cap.
    scalars: tuple[tuple[int, int, int, int, float, int, float], int | None, float | None]
    attend: _Launch
    query_gradient: _Launch
    key_value_gradients: _Launch
    shares: int  # The programs that each sum a part of one key's gradient.


@functools.lru_cache(maxsize=64)
def _plan(
    shape: torch.Size,
    key_shape: torch.Size,
    dtype: torch.dtype,
    chip: attention_tiles.Chip,
    documents: bool,
    dropout: float,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    first_key: int,
    tma: bool,
) -> _Plan:
    (batch, length, heads, size), (_, keys, kv_heads, _) = shape, key_shape
    if size > LARGEST_HEAD:
        raise UsageError(f"Triton attention takes heads of up to {LARGEST_HEAD}, not {size}")
    group, width = heads // kv_heads, max(16, next_power_of_2(size))
    masks = documents or dropout > 0 or window is not None or softcap is not None
    tiles = attention_tiles.tiles_for(chip, width, dtype, masks, dropout > 0, tma)

    def blocks(tile: attention_tiles.Tile, positions: int) -> int:
        return batch * heads * ceil_div(positions, tile.ROWS)

    def prepare(kernel: Any, tile: attention_tiles.Tile, *owned: str, **options: int) -> _Launch:
        """A program has ROWS positions of the `owned` tensors, and walks over the others."""
        options |= {"GROUP": group, "SIZE": size, "WIDTH": width} | tile._asdict()
        rows = [tile.ROWS if name in owned else tile.STEP for name in kernel.arg_names]
        programs = blocks(tile, keys if "key" in owned else length) // options.get("FOLD", 1)
        return _Launch(kernel, programs, options, [[1, 1, n, width] for n in rows] if tma else None)

    most = min(group, max(1, blocks(tiles.key_value_gradients, keys) // ENOUGH_PROGRAMS))
    fold = max(n for n in range(1, most + 1) if group % n == 0)
    sizes = length, keys - length, first_key, heads
    numbers = *sizes, float(scale or size**-0.5), drop_threshold(dropout), 1.0 - dropout
    return _Plan(
        (numbers, window, softcap and float(softcap)),
        prepare(attend, tiles.attend, "query"),
        prepare(query_gradient, tiles.query_gradient, "query", "grad_out", "out"),
        prepare(key_value_gradients, tiles.key_value_gradients, "key", "value", FOLD=fold),
        group // fold,
    )


def _plan_for(query: Tensor, key: Tensor, starts: Tensor | None, *settings: Any) -> _Plan:
    chip = attention_tiles.chip_of(query.device)
    return _plan(query.shape, key.shape, query.dtype, chip, starts is not None, *settings)


def _descriptor(x: Tensor, tile: list[int]) -> TensorDescriptor:
    """Heads come before positions, as Triton drops only a tile's leading dimensions for free."""
    x = aligned(x)
    (batch, length, heads, size), (sample, position, head, _) = x.shape, x.stride()
    return TensorDescriptor(x, [batch, heads, length, size], [sample, head, position, 1], tile)


def _forward_buffers(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None, seeds: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each query's log-sum-exp and dropout key."""
    batch, length, heads, _size = query.shape
    log_sums = query.new_empty((batch, heads, length), dtype=torch.float32)
    row_keys = query.new_empty(0 if seeds is None else log_sums.shape, dtype=torch.int32)
    return query.new_empty(query.shape), log_sums, row_keys


@opaque("attention", _forward_buffers)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor | None,
    seeds: Tensor | None,
    dropout: float,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    first_key: int,
    tma: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    plan = _plan_for(query, key, starts, dropout, window, scale, softcap, first_key, tma)
    out, log_sums, row_keys = _forward_buffers(query, key, value, starts, seeds)
    masks = *dense(starts, seeds), None if seeds is None else row_keys
    plan.attend((query, key, value), (out,), log_sums, *masks, *plan.scalars)
    return out, log_sums, row_keys


@opaque("attention_backward", gradient_buffer)
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    row_keys: Tensor | None,
    grad: Tensor,
    dropout: float,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    first_key: int,
    tma: bool,
) -> Tensor:
    plan = _plan_for(query, key, starts, dropout, window, scale, softcap, first_key, tma)
    packed = gradient_buffer(query, key)
    batch, length, kv_heads, size = key.shape
    grad_query, grad_keys_values = gradient_parts(packed, query, key)
    parts = grad_keys_values
    if plan.shares > 1:
        shape = batch, length, 2 * kv_heads * plan.shares, size
        parts = key.new_empty(shape, dtype=torch.float32)
    inputs, per_query = (query, key, value, grad), (log_sums, torch.empty_like(log_sums))
    shared = row_keys, *plan.scalars
    plan.query_gradient((*inputs, out), (grad_query,), *per_query, *dense(starts), *shared)
    stops = None if starts is None else document_stops(starts)
    plan.key_value_gradients(inputs, parts.chunk(2, 2), *per_query, stops, *shared)
    if plan.shares > 1:
        grad_keys_values.copy_(parts.view(batch, length, -1, plan.shares, size).sum(3))
    return packed


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: Tensor | None,
        seeds: Tensor | None,
        settings: tuple[float, int | None, float | None, float | None, int, bool],
    ) -> Tensor:
        out, log_sums, row_keys = _forward(query, key, value, starts, seeds, *settings)
        keys = None if seeds is None else row_keys
        ctx.save_for_backward(query, key, value, starts, out, log_sums, keys)
        ctx.settings = settings
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, starts, out, log_sums, row_keys = ctx.saved_tensors
        packed = _backward(query, key, value, starts, out, log_sums, row_keys, grad, *ctx.settings)
        return *gradients(packed, query, key), None, None, None


def attention(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, tma: bool = False
) -> Tensor:
    """`tma` needs sm_90 or later, and heads of a multiple of 16 bytes."""
    starts, dropout, seeds, window, scale, softcap, first_key = checked(options, key.shape[1])
    settings = dropout, window, scale, softcap, first_key, tma
    return _Attention.apply(query, key, value, starts, seeds if dropout else None, settings)
