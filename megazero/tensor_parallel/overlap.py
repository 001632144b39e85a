"""Matmuls cut into pieces, so that the collective before or after them runs beside them.

This is the collective matmul of Wang et al. (2022). With sequence parallelism the rows fall into
one block a rank. A rank's own block needs no communication, and the others travel in
`parallel.rounds` rounds of direct messages: while one round is on the wire, another's blocks are
multiplied. `--no-overlap` keeps the cuts and waits at once, so it gives the same bits.
"""

import functools
from itertools import groupby, pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megazero.distributed.work import Work
from megazero.kernels import matmul as plain
from megazero.tensor_parallel.context import TensorParallel


class Operand(Protocol):
    """A weight [inputs, outputs] in a form of its own, such as FP8."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of the product."""

    def multiply(self, left: Tensor, rows: slice, bias: Tensor | None, out: Tensor) -> None:
        """`left` is those `rows` of all tokens."""


Weight = Tensor | Operand


def _matmul(left: Tensor, rows: slice, weight: Weight, bias: Tensor | None, out: Tensor) -> None:
    if isinstance(weight, Tensor):
        plain.matmul(left, weight, bias, out=out)
    else:
        weight.multiply(left, rows, bias, out)


class Round(NamedTuple):
    ahead: tuple[int, ...]  # The ranks whose blocks of rows this round multiplies.
    behind: tuple[int, ...]  # The ranks that multiply our block in this round.
    spans: tuple[tuple[int, int], ...]  # `ahead` as ranges: two where it wraps past the last rank.


@functools.cache
def plan_rounds(rank: int, ranks: int, rounds: int) -> tuple[Round, ...]:
    """Peers by their distance round the ring, so that no rank is asked by all at once."""
    edges = [1 + (ranks - 1) * index // rounds for index in range(rounds + 1)]
    plan = []
    for distances in (range(*ends) for ends in pairwise(edges)):
        runs = [list(run) for _, run in groupby(distances, lambda d: (rank + d) // ranks)]
        spans = tuple(((rank + run[0]) % ranks, (rank + run[-1]) % ranks + 1) for run in runs)
        ahead = tuple((rank + distance) % ranks for distance in distances)
        plan.append(Round(ahead, tuple((rank - d) % ranks for d in distances), spans))
    return tuple(plan)


def gather_matmul(
    parallel: TensorParallel,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    keep: bool = True,
) -> tuple[Tensor, Tensor]:
    """gather(x) @ weight + bias, and gather(x), which is complete only with `keep`."""
    if not (parallel.rounds and parallel.sequence_parallel):
        gathered = parallel.gather(x)
        return plain.matmul(gathered, weight, bias), gathered
    x = x.contiguous()
    gathered, arrivals = start_rounds(parallel, x)
    if keep:
        parallel.own_tokens(gathered).copy_(x)
    return matmul_in_rounds(parallel, x, gathered, arrivals, weight, bias), gathered


def start_rounds(parallel: TensorParallel, x: Tensor) -> tuple[Tensor, list[Work]]:
    """All tokens but this rank's own, and each round in which they arrive."""
    group = parallel.group
    gathered = x.new_empty((group.size * x.shape[0], x.shape[1]))
    blocks, arrivals = gathered.chunk(group.size), []
    for ahead, behind, _ in plan_rounds(group.rank, group.size, parallel.rounds):
        exchange = group.start_exchange(dict.fromkeys(behind, x), {r: blocks[r] for r in ahead})
        arrivals.append(parallel.started(exchange))
    return gathered, arrivals


def matmul_in_rounds(
    parallel: TensorParallel,
    x: Tensor,
    gathered: Tensor,
    arrivals: list[Work],
    weight: Weight,
    bias: Tensor | None,
) -> Tensor:
    """Of this rank's own tokens x first, and then of those that `start_rounds` brings."""
    group, rows = parallel.group, x.shape[0]
    y = x.new_empty((group.size * rows, weight.shape[1]), dtype=weight.dtype)
    own = slice(group.rank * rows, (group.rank + 1) * rows)
    _matmul(x, own, weight, bias, y[own])
    plan = plan_rounds(group.rank, group.size, parallel.rounds)
    for (_, _, spans), arrival in zip(plan, arrivals, strict=True):
        arrival.wait()
        for first, stop in spans:
            span = slice(first * rows, stop * rows)
            _matmul(gathered[span], span, weight, bias, y[span])
    return y


def matmul_reduce(parallel: TensorParallel, x: Tensor, weight: Tensor) -> Tensor:
    """This rank's tokens of the sum over the ranks of x @ weight."""
    if not parallel.rounds:
        return parallel.reduce(plain.matmul(x, weight))
    if parallel.sequence_parallel:
        return matmul_reduce_scatter(parallel, x, weight)
    return _matmul_all_reduce(parallel, x, weight)


def matmul_reduce_scatter(parallel: TensorParallel, x: Tensor, weight: Weight) -> Tensor:
    group = parallel.group
    rows, sends = x.shape[0] // group.size, []
    partial = x.new_empty((x.shape[0], weight.shape[1]), dtype=weight.dtype)
    terms = partial.new_empty((group.size, rows, weight.shape[1]))  # Each rank's, for our tokens.
    outgoing, incoming = partial.chunk(group.size), terms.unbind()
    for ahead, behind, spans in plan_rounds(group.rank, group.size, parallel.rounds):
        for first, stop in spans:
            span = slice(first * rows, stop * rows)
            _matmul(x[span], span, weight, None, partial[span])
        exchange = group.start_exchange(
            {r: outgoing[r] for r in ahead}, {r: incoming[r] for r in behind}
        )
        sends.append(parallel.started(exchange))
    own = slice(group.rank * rows, (group.rank + 1) * rows)
    _matmul(x[own], own, weight, None, incoming[group.rank])
    for send in sends:
        send.wait()
    return terms.sum(0)  # In fp32, where a ring would round after every rank.


def _matmul_all_reduce(parallel: TensorParallel, x: Tensor, weight: Tensor) -> Tensor:
    """Every row needs every rank, so nothing is left to hide the last piece's all-reduce."""
    y, count = x.new_empty((x.shape[0], weight.shape[1])), parallel.rounds + 1
    reductions = [
        parallel.start_reduce(plain.matmul(rows, weight, out=piece))[1]
        for rows, piece in zip(x.chunk(count), y.chunk(count), strict=True)
    ]
    for reduction in reductions:
        reduction.wait()
    return y
