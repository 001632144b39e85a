"""Flash attention in Triton: the launches and the gradient. The kernels are attention_programs."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megazero.errors import UsageError
from megazero.kernels import attention_programs, attention_tiles
from megazero.kernels.documents import document_stops
from megazero.kernels.dropout import drop_threshold
from megazero.kernels.launch import dense, launch
from megazero.kernels.opaque import opaque

LARGEST_HEAD = 256
# A group's query heads are shared out among programs until there are this many, to fill the chip.
ENOUGH_PROGRAMS = 512


class _Launch(NamedTuple):
    kernel: Any
    programs: int
    options: dict[str, Any]

    def __call__(self, device: torch.device, *args: Any) -> None:
        launch(self.kernel, device, self.programs, *args, **self.options)
        # Triton compares each global constant with its compiled value on every launch, which
        # costs more than the rest of the launch. Ours never change.
        self.kernel.used_global_vals = {}


class _Plan(NamedTuple):
    """All that follows from the shapes, so that a launch need not work it out again."""

    numbers: tuple[int, int, float, int, float]
    attend: _Launch
    query_gradient: _Launch
    key_value_gradients: _Launch
    shares: int  # The programs that each sum a part of one key's gradient.


@functools.lru_cache(maxsize=64)
def _plan(
    shape: torch.Size,
    kv_heads: int,
    dtype: torch.dtype,
    chip: attention_tiles.Chip,
    documents: bool,
    dropout: float,
) -> _Plan:
    batch, length, heads, size = shape
    if size > LARGEST_HEAD:
        raise UsageError(f"Triton attention takes heads of up to {LARGEST_HEAD}, not {size}")
    group, width = heads // kv_heads, max(16, 1 << (size - 1).bit_length())
    constants = {"GROUP": group, "SIZE": size, "WIDTH": width}
    tiles = attention_tiles.tiles_for(chip, width, dtype, documents or dropout > 0)
    attend, queries, keys = (
        _Launch(kernel, batch * heads * -(-length // tile.ROWS), constants | tile._asdict())
        for kernel, tile in zip(attention_programs.KERNELS, tiles, strict=True)
    )
    most = min(group, max(1, keys.programs // ENOUGH_PROGRAMS))
    fold = max(n for n in range(1, most + 1) if group % n == 0)
    keys = _Launch(keys.kernel, keys.programs // fold, keys.options | {"FOLD": fold})
    numbers = length, heads, size**-0.5, drop_threshold(dropout), 1.0 - dropout
    return _Plan(numbers, attend, queries, keys, group // fold)


def _plan_for(query: Tensor, key: Tensor, starts: Tensor | None, dropout: float) -> _Plan:
    chip = attention_tiles.chip_of(query.device)
    return _plan(query.shape, key.shape[2], query.dtype, chip, starts is not None, dropout)


def _strided(*tensors: Tensor) -> tuple[tuple[Any, ...], ...]:
    """Each tensor with its first three strides. The last must be 1."""
    pointers: tuple[tuple[Any, ...], ...] = ()
    for x in tensors:
        if (strides := x.stride())[3] != 1:
            x = x.contiguous()
            strides = x.stride()
        pointers += ((x, *strides[:3]),)
    return pointers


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
) -> tuple[Tensor, Tensor, Tensor]:
    plan = _plan_for(query, key, starts, dropout)
    out, log_sums, row_keys = _forward_buffers(query, key, value, starts, seeds)
    masks = dense(starts), dense(seeds), None if seeds is None else row_keys
    plan.attend(query.device, _strided(query, key, value, out), log_sums, *masks, plan.numbers)
    return out, log_sums, row_keys


def _gradient_buffer(query: Tensor, key: Tensor, *_: Any) -> Tensor:
    """dQ, dK and dV side by side, as the projection that made the three wants them."""
    batch, length, heads, size = query.shape
    return query.new_empty((batch, length, heads + 2 * key.shape[2], size))


@opaque("attention_backward", _gradient_buffer)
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
) -> Tensor:
    plan, packed = _plan_for(query, key, starts, dropout), _gradient_buffer(query, key)
    (batch, length, kv_heads, size), heads = key.shape, query.shape[2]
    parts = grad_keys_values = packed[:, :, heads:]
    if plan.shares > 1:
        shape = batch, length, 2 * kv_heads * plan.shares, size
        parts = key.new_empty(shape, dtype=torch.float32)
    *inputs, saved_out, grad_query = _strided(query, key, value, grad, out, packed)
    per_query = log_sums, torch.empty_like(log_sums)
    tensors = *inputs, saved_out, grad_query
    plan.query_gradient(query.device, tensors, *per_query, dense(starts), row_keys, plan.numbers)
    tensors = *inputs, *_strided(*parts.chunk(2, 2))
    stops = None if starts is None else document_stops(starts)
    plan.key_value_gradients(query.device, tensors, *per_query, stops, row_keys, plan.numbers)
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
        dropout: float,
    ) -> Tensor:
        out, log_sums, row_keys = _forward(query, key, value, starts, seeds, dropout)
        keys = None if seeds is None else row_keys
        ctx.save_for_backward(query, key, value, starts, out, log_sums, keys)
        ctx.dropout, ctx.heads = dropout, (query.shape[2], key.shape[2], key.shape[2])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, starts, out, log_sums, row_keys = ctx.saved_tensors
        packed = _backward(query, key, value, starts, out, log_sums, row_keys, grad, ctx.dropout)
        return *packed.split_with_sizes(ctx.heads, 2), None, None, None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None,
    dropout: float,
    seeds: Tensor | None,
) -> Tensor:
    return _Attention.apply(query, key, value, document_starts, seeds if dropout else None, dropout)
