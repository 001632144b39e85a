"""Flash attention in Triton: the launches and the gradient. The kernels are attention_programs."""

from typing import Any

import torch
import triton
from torch import Tensor

from megazero.errors import UsageError
from megazero.kernels import attention_programs, attention_tiles
from megazero.kernels.dropout import drop_threshold
from megazero.kernels.launch import dense, launch, unit_stride

LARGEST_HEAD = 256
# A group's query heads are shared out among programs until there are this many, to fill the chip.
ENOUGH_PROGRAMS = 512


def _strided(*tensors: Tensor) -> tuple[tuple[Any, ...], ...]:
    return tuple((x, *x.stride()[:3]) for x in map(unit_stride, tensors))


class _Problem:
    """What the three launches have in common."""

    def __init__(self, query: Tensor, key: Tensor, starts: Tensor | None, dropout: float) -> None:
        self.batch, self.length, self.heads, size = query.shape
        if size > LARGEST_HEAD:
            raise UsageError(f"Triton attention takes heads of up to {LARGEST_HEAD}, not {size}")
        self.device, self.group = query.device, self.heads // key.shape[2]
        width = max(16, triton.next_power_of_2(size))
        chip = attention_tiles.chip_of(self.device)
        masks = starts is not None or dropout > 0
        self.tiles = attention_tiles.tiles_for(chip, width, query.dtype, masks)
        self.numbers = self.length, self.heads, size**-0.5, drop_threshold(dropout), 1.0 - dropout
        self.constants = {"GROUP": self.group, "SIZE": size, "WIDTH": width}

    def programs(self, tile: attention_tiles.Tile) -> int:
        return self.batch * self.heads * triton.cdiv(self.length, tile.ROWS)

    def fold(self) -> int:
        """How many query heads one program of the keys' gradient sums over."""
        most = max(1, self.programs(self.tiles.key_value_gradients) // ENOUGH_PROGRAMS)
        return max(n for n in range(1, min(most, self.group) + 1) if self.group % n == 0)

    def launch(self, kernel: Any, tile: attention_tiles.Tile, *args: Any, **options: int) -> None:
        programs = self.programs(tile) // options.get("FOLD", 1)
        options |= self.constants | tile._asdict()
        launch(kernel, self.device, programs, *args, self.numbers, **options)


def _output_buffers(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None, seeds: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each query's log-sum-exp and dropout key."""
    batch, length, heads, _size = query.shape
    log_sums = query.new_empty((batch, heads, length), dtype=torch.float32)
    row_keys = query.new_empty(0 if seeds is None else log_sums.shape, dtype=torch.int32)
    return query.new_empty(query.shape), log_sums, row_keys


@torch.library.custom_op("megazero::attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor | None,
    seeds: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    problem = _Problem(query, key, starts, dropout)
    out, log_sums, row_keys = _output_buffers(query, key, value, starts, seeds)
    masks = dense(starts), dense(seeds), None if seeds is None else row_keys
    tensors = _strided(query, key, value, out)
    problem.launch(attention_programs.attend, problem.tiles.attend, tensors, log_sums, *masks)
    return out, log_sums, row_keys


def _stops(starts: Tensor | None) -> Tensor | None:
    """For each key, the first later query that does not see it."""
    if starts is None:
        return None
    keys = torch.arange(starts.shape[1], dtype=starts.dtype, device=starts.device)
    return torch.searchsorted(starts, keys.repeat(len(starts), 1), right=True, out_int32=True)


@torch.library.custom_op("megazero::attention_backward", mutates_args=())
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
) -> tuple[Tensor, Tensor, Tensor]:
    problem = _Problem(query, key, starts, dropout)
    inputs, starts = _strided(query, key, value), dense(starts)
    grad, grad_query = unit_stride(grad), query.new_empty(query.shape)
    per_query = log_sums, torch.empty_like(log_sums)
    problem.launch(
        attention_programs.query_gradient,
        problem.tiles.query_gradient,
        *(inputs + _strided(out, grad, grad_query), *per_query, starts, row_keys),
    )
    fold = problem.fold()
    shares = problem.group // fold
    shape = (*key.shape[:2], problem.heads // fold, key.shape[3])
    parts = [key.new_empty(shape, dtype=key.dtype if shares == 1 else torch.float32) for _ in "kv"]
    problem.launch(
        attention_programs.key_value_gradients,
        problem.tiles.key_value_gradients,
        *(inputs + _strided(grad, *parts), *per_query, _stops(starts), row_keys),
        FOLD=fold,
    )
    if shares > 1:
        parts = [part.unflatten(2, (-1, shares)).sum(3).to(key.dtype) for part in parts]
    return grad_query, parts[0], parts[1]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    query, key, value, starts, seeds, ctx.dropout = inputs
    out, log_sums, row_keys = output
    ctx.mark_non_differentiable(log_sums)
    ctx.set_materialize_grads(False)
    keys = None if seeds is None else row_keys
    ctx.save_for_backward(query, key, value, starts, out, log_sums, keys)


def _gradients(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, grad, ctx.dropout), None, None, None


_forward.register_fake(_output_buffers)
_forward.register_autograd(_gradients, setup_context=_save)
_backward.register_fake(lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None,
    dropout: float,
    seeds: Tensor | None,
) -> Tensor:
    return _forward(query, key, value, document_starts, seeds if dropout else None, dropout)[0]
