"""Attention of a rank's own queries to everyone's keys and values, which backward fetches again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from megazero.config.layout import head_groups
from megazero.context_parallel.context import (
    Arriving,
    ContextParallel,
    Departures,
    leaf,
    one_ahead,
    tokens_first,
)
from megazero.context_parallel.key_exchange import AllGather, KeyExchange, WindowExchange
from megazero.context_parallel.zigzag import own_chunks, reach
from megazero.kernels.documents import starts_within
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
    return _Attention.apply(query, key, value, parallel, attend, options)


class _View(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Fetched:
    """One group's keys and values. Autograd saves a view of them as its place, and no memory."""

    def __init__(self) -> None:
        self.values: Tensor | None = None

    def saving(self) -> saved_tensors_hooks:
        def pack(x: Tensor) -> Tensor | _View:
            assert self.values is not None
            if x.untyped_storage() is self.values.untyped_storage():
                return _View(x.size(), x.stride(), int(x.storage_offset()))
            return x.detach()  # Or an output would own its own graph node in a cycle.

        def unpack(saved: Tensor | _View) -> Tensor:
            assert self.values is not None
            return self.values.as_strided(*saved) if isinstance(saved, _View) else saved

        return saved_tensors_hooks(pack, unpack)


class _Graph(NamedTuple):
    """One call of the kernel: a chunk of queries, in one group of heads."""

    rows: slice  # Its keys, among the fetched.
    output: GradientEdge
    inputs: list[GradientEdge]


class _Source(torch.autograd.Function):
    """Starts a graph. Unlike a leaf, it does not keep the values alive."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in values)


def _within(options: AttentionOptions, keys: range) -> AttentionOptions:
    starts = options.document_starts
    own = None if starts is None else starts_within(starts, keys)
    return options._replace(document_starts=own, first_key=keys.start)


def _attend(
    attend: Attention,
    query: Tensor,
    fetched: _Fetched,
    rows: slice,
    options: AttentionOptions,
    out: Tensor,
    differentiate: bool,
) -> list[_Graph]:
    """Fills `out`, and gives the graph if one is wanted."""
    assert fetched.values is not None
    key, value = fetched.values[rows].transpose(0, 1).chunk(2, dim=2)
    with torch.set_grad_enabled(differentiate), fetched.saving():
        query, key, value = _Source.apply(leaf(out.new_empty(0), differentiate), query, key, value)
        output = attend(query, key, value, options)
        edges = [get_gradient_edge(x) for x in (output, query, key, value) if differentiate]
    out.copy_(output)
    return [_Graph(rows, edges[0], edges[1:])] if edges else []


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
        group, length, window = parallel.group, query.shape[1], options.window
        exchange: KeyExchange = AllGather(parallel)
        if window and window < length * group.size:
            exchange = WindowExchange(parallel, length, window)
        count, differentiate = head_groups(key.shape[2]), any(ctx.needs_input_grad)
        queries, keys, values = (x.detach().chunk(count, dim=2) for x in (query, key, value))
        seeds = [None] * count if options.seeds is None else options.seeds.chunk(count, dim=1)

        def start_fetch(number: int) -> Arriving[Tensor]:
            return exchange.start_fetch(tokens_first([keys[number], values[number]]))

        result = query.new_empty(query.shape)
        ctx.exchange, ctx.start_fetch, ctx.groups = exchange, start_fetch, []
        fetching = one_ahead(start_fetch, count)
        for own_queries, own_seeds, into in zip(
            queries, seeds, result.chunk(count, 2), strict=True
        ):
            fetched, graphs = _Fetched(), []
            fetched.values = next(fetching)
            chunks = own_chunks(group.rank, group.size, length)
            for chunk, own, out in zip(
                chunks, own_queries.chunk(2, 1), into.chunk(2, 1), strict=True
            ):
                seen = reach(chunk, window)
                rows = slice(first := exchange.row_of(seen.start), first + len(seen))
                for_chunk = _within(options, seen)._replace(seeds=own_seeds)
                graphs += _attend(attend, own, fetched, rows, for_chunk, out, differentiate)
            ctx.groups.append((fetched, graphs))
            fetched.values = None
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        count, grad_query, returning = len(ctx.groups), grad.new_empty(grad.shape), Departures()
        fetching = one_ahead(ctx.start_fetch, count)
        by_group = zip(ctx.groups, grad.chunk(count, 2), grad_query.chunk(count, 2), strict=True)
        for (fetched, graphs), own_grad, into in by_group:
            fetched.values = next(fetching)
            total = torch.zeros_like(fetched.values, dtype=torch.float32)
            for graph, of_chunk, own in zip(
                graphs, own_grad.chunk(2, 1), into.chunk(2, 1), strict=True
            ):
                grads = torch.autograd.grad([graph.output], graph.inputs, [of_chunk])
                own.copy_(grads[0])
                targets = total[graph.rows].transpose(0, 1).chunk(2, dim=2)
                torch._foreach_add_(targets, grads[1:])
                del grads, targets
            fetched.values = None
            returning.add(ctx.exchange.start_return(total))
            del total
        halves = (x.transpose(0, 1).to(grad.dtype).chunk(2, dim=2) for x in returning.take())
        grad_key, grad_value = (torch.cat(x, dim=2) for x in zip(*halves, strict=True))
        del ctx.groups, ctx.start_fetch
        return grad_query, grad_key, grad_value, None, None, None
