"""Attention on whole samples and a share of the heads, between two all-to-alls."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from megazero.config.layout import head_groups
from megazero.context_parallel.context import (
    Arriving,
    ContextParallel,
    Departures,
    by_rank,
    in_sample_order,
    leaf,
    one_ahead,
    tokens_first,
)
from megazero.errors import UsageError
from megazero.kernels.interface import Attention, AttentionOptions


def attention(
    parallel: ContextParallel,
    attend: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """The tensors hold this rank's tokens. `options` describe whole samples."""
    size = parallel.group.size
    if query.shape[2] % size:
        raise UsageError(
            f"a layer attends with {query.shape[2]} heads per rank, which --cp-comm-type a2a "
            f"cannot divide among {size} ranks; use all_gather"
        )
    # Ranks whose queries share a key/value head each get a copy.
    if (copies := size // math.gcd(size, key.shape[2])) > 1:
        key, value = (
            x.unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (key, value)
        )
    return _Attention.apply(query, key, value, parallel, attend, options)


class _Trade:
    """Rank r computes the r-th share of the heads, in `count` groups."""

    def __init__(self, parallel: ContextParallel, count: int) -> None:
        self._parallel, self._group, self.count = parallel, parallel.group, count

    def start_to_heads(self, tensors: Sequence[Tensor], number: int) -> Arriving[Sequence[Tensor]]:
        """From this rank's tokens of all heads, to all tokens of its group of that number."""
        shares = [
            x.unflatten(2, (self._group.size, self.count, -1))[:, :, :, number] for x in tensors
        ]
        # [ranks, own tokens, batch, the group's heads, size]
        message = torch.cat([x.permute(2, 1, 0, 3, 4) for x in shares], dim=3).contiguous()
        received, heads = torch.empty_like(message), [x.shape[3] for x in shares]
        work = self._group.start_all_to_all(received, message)
        return self._parallel.arriving(
            work, lambda: in_sample_order(received).transpose(0, 1).split(heads, dim=2)
        )

    def start_to_tokens(self, tensors: Sequence[Tensor]) -> Arriving[Tensor]:
        """The way back. It gives [batch, own tokens, ranks, the tensors' heads, size]."""
        message = by_rank(tokens_first(tensors), self._group.size)
        received = torch.empty_like(message)
        work = self._group.start_all_to_all(received, message)
        return self._parallel.arriving(work, lambda: received.permute(2, 1, 0, 3, 4))


def _joined(groups: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(groups), dim=3).flatten(2, 4)


class _Attention(torch.autograd.Function):
    """The kernel's own graphs are kept inside, so that backward can put messages between them."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        parallel: ContextParallel,
        attend: Attention,
        options: AttentionOptions,
    ) -> Tensor:
        group, differentiate = parallel.group, any(ctx.needs_input_grad)
        trade = ctx.trade = _Trade(parallel, head_groups(key.shape[2] // group.size))
        seeds = options.seeds
        ctx.graphs, returning = [], Departures()
        arrivals = one_ahead(lambda n: trade.start_to_heads((query, key, value), n), trade.count)
        for number, arrived in enumerate(arrivals):
            if seeds is not None:
                own = seeds.unflatten(1, (group.size, trade.count, -1))[:, group.rank, number]
                options = options._replace(seeds=own)
            inputs = [leaf(x, differentiate) for x in arrived]
            # With hooks of its own: a caller's checkpoint must not replay this for each group.
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                output = attend(inputs[0], inputs[1], inputs[2], options)
            ctx.graphs += [(output, inputs)] * differentiate
            returning.add(trade.start_to_tokens([output]))
        return _joined(returning.take())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        trade, returning = ctx.trade, Departures()
        heads = [x.shape[2] for x in ctx.graphs[0][1]]
        for (arrived,) in one_ahead(lambda n: trade.start_to_heads([grad], n), trade.count):
            output, inputs = ctx.graphs.pop(0)
            returning.add(trade.start_to_tokens(torch.autograd.grad(output, inputs, arrived)))
        parts = (group.split(heads, dim=3) for group in returning.take())
        return *map(_joined, zip(*parts, strict=True)), None, None, None
