"""Table look-ups whose gradients go straight into the flat buffer, never through a dense copy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megazero.sharding.parameter import ShardedParam
from megazero.tensor_parallel.context import TensorParallel


def vocab_parallel_embedding(
    table: ShardedParam, ids: Tensor, parallel: TensorParallel, padding: int | None = None
) -> Tensor:
    """This rank's tokens of table[ids], for all tokens' `ids`. The table may be split by rows.

    As in nn.Embedding, the row `padding` gets no gradient from a lookup.
    """
    if table.spec.split_dim is None or parallel.group.size == 1:
        return _Embedding.apply(table.param, table, parallel.own_tokens(ids), padding)
    return _VocabParallelEmbedding.apply(table.param, table, ids, parallel, padding)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, table: ShardedParam, ids: Tensor, padding: int | None
    ) -> Tensor:
        ctx.table, ctx.ids, ctx.padding = table, ids, padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        if ctx.padding is not None:
            grad = grad.masked_fill((ctx.ids == ctx.padding)[:, None], 0)
        ctx.table.add_rows(ctx.ids, grad)
        return None, None, None, None


class _VocabParallelEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        table: ShardedParam,
        ids: Tensor,
        parallel: TensorParallel,
        padding: int | None,
    ) -> Tensor:
        (rows,) = table.spec.tp_slices(parallel.group.rank, parallel.group.size)
        local = ids - rows.start
        ctx.table, ctx.parallel = table, parallel
        ctx.ids = local.clamp(0, rows.length - 1)
        ctx.splits_output = False
        elsewhere = (ctx.ids != local)[:, None]
        ctx.no_gradient = elsewhere if padding is None else elsewhere | (ids == padding)[:, None]
        return parallel.reduce(F.embedding(ctx.ids, weight).masked_fill_(elsewhere, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.table.add_rows(ctx.ids, ctx.parallel.gather(grad).masked_fill(ctx.no_gradient, 0))
        return None, None, None, None, None
