"""The two regions of a layer under tensor parallelism, and the ways between them.

Outside the tensor-parallel region, a rank holds whole rows of its tokens, and whole gradients.
Inside, after a column-parallel linear, it holds its own heads or channels of all tokens, and so
only a part of the gradient of anything that all ranks share.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megazero.sharding.spec import ParamSpec
from megazero.tensor_parallel.context import Build, TensorParallel


def copy_to_tensor_parallel_region(build: Build, x: Tensor) -> Tensor:
    """[this rank's tokens, ...] -> [all tokens, ...]. Backward sums the gradient over the ranks."""
    return _apply(_Enter.apply, x, build.parallel)


def reduce_from_tensor_parallel_region(build: Build, x: Tensor) -> Tensor:
    """[all tokens, ...] -> [this rank's tokens, ...], summed over the ranks."""
    return _apply(_Leave.apply, x, build.parallel)


def gather_columns(x: Tensor, spec: ParamSpec, parallel: TensorParallel) -> Tensor:
    """[all tokens, this rank's rows of `spec`] -> [this rank's tokens, all its rows]."""
    if parallel.group.size == 1:
        return x[:, : spec.shape[0]]
    return _apply(_GatherColumns.apply, x, parallel, spec)


def _apply(function: Callable[..., Tensor], x: Tensor, parallel: TensorParallel, *rest: Any) -> Any:
    if parallel.group.size == 1:
        return x
    if torch.compiler.is_compiling():  # It cannot trace our collectives.
        return torch.compiler.disable(function)(x, parallel, *rest)
    return function(x, parallel, *rest)


def _summed(x: Tensor, parallel: TensorParallel) -> Tensor:
    return parallel.reduce(x.clone(memory_format=torch.contiguous_format))


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parallel: TensorParallel) -> Tensor:
        ctx.parallel, ctx.splits_output = parallel, True
        return parallel.gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.parallel), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parallel: TensorParallel) -> Tensor:
        ctx.parallel, ctx.splits_output = parallel, False
        return _summed(x, parallel)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.parallel.gather(grad), None


class _GatherColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parallel: TensorParallel, spec: ParamSpec) -> Tensor:
        group = parallel.group
        slices = [spec.tp_slices(rank, group.size)[0] for rank in range(group.size)]
        ctx.parallel, ctx.splits_output = parallel, False
        ctx.own, ctx.shape = slices[group.rank], x.shape
        parts = zip(group.all_gather(x.contiguous()), slices, strict=True)
        return torch.cat([parallel.own_tokens(part)[:, : own.length] for part, own in parts], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own, padded = ctx.own, grad.new_zeros(ctx.shape)
        padded[:, : own.length] = ctx.parallel.gather(grad).narrow(1, own.start, own.length)
        return padded, None, None


class Use(NamedTuple):
    """A leaf tensor or a node of a layer's graph, and where its value is read."""

    source: Any
    inside: bool  # In the tensor-parallel region.
    splits_output: bool | None  # Of a way between the regions. None for all else.


def uses_in_graph(outputs: Iterable[Tensor]) -> Iterator[Use]:
    """Walks back from `outputs`, which lie outside the region."""
    pending = [(x.view_as(x).grad_fn, False) for x in outputs if x.requires_grad]
    seen = set(pending)
    while pending:
        node: Any
        node, inside = pending.pop()
        if hasattr(node, "variable"):
            yield Use(node.variable, inside, None)
            continue
        linear = getattr(node, "layer", None)
        splits_output = getattr(node if linear is None else linear, "splits_output", None)
        yield Use(node, inside, splits_output)
        if splits_output is not None:
            inside = not splits_output
        # A parallel linear reads its weight and its bias where it is split, whatever its input.
        split = getattr(node, "split_params", ())  # Of a node that is a whole pair of linears.
        if splits_output is not None:
            split = getattr(linear, "sharded_params", ())
        own = {id(sharded.param) for sharded in split}
        edges = [
            (child, inside or id(getattr(child, "variable", None)) in own)
            for child, _ in node.next_functions
            if child is not None
        ]
        pending += [edge for edge in edges if edge not in seen]
        seen.update(edges)
