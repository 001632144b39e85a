"""Matmuls cut into pieces, so that the collective before or after them runs beside them.

This is the collective matmul of Wang et al. (2022). With sequence parallelism the rows fall into
one block a rank. A rank's own block needs no communication, and the others travel in
`parallel.rounds` rounds of direct messages: while one round is on the wire, another's blocks are
multiplied. `--no-overlap` keeps the cuts and waits at once, so it gives the same bits.
"""

import functools
from itertools import groupby, pairwise
from typing import NamedTuple, Protocol

from torch import Tensor

from megazero.kernels import matmul as plain
from megazero.tensor_parallel.context import TensorParallel


class Operand(Protocol):
    """A weight [inputs, outputs] in a form of its own, such as FP8. Only for cut collectives."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def multiply(self, left: Tensor, bias: Tensor | None, out: Tensor) -> Tensor: ...


Weight = Tensor | Operand


def _matmul(left: Tensor, weight: Weight, bias: Tensor | None = None, *, out: Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return plain.matmul(left, weight, bias, out=out)
    return weight.multiply(left, bias, out)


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
    weight: Weight,
    bias: Tensor | None = None,
    *,
    keep: bool = True,
) -> tuple[Tensor, Tensor]:
    """gather(x) @ weight + bias, and gather(x), which is complete only with `keep`."""
    if not (parallel.rounds and parallel.sequence_parallel):
        gathered = parallel.gather(x)
        return plain.matmul(gathered, weight, bias), gathered  # type: ignore[arg-type]
    group, rows, x = parallel.group, x.shape[0], x.contiguous()
    plan = plan_rounds(group.rank, group.size, parallel.rounds)
    gathered = x.new_empty((group.size * rows, x.shape[1]))
    blocks, arrivals = gathered.chunk(group.size), []
    for ahead, behind, _ in plan:
        exchange = group.start_exchange(dict.fromkeys(behind, x), {r: blocks[r] for r in ahead})
        arrivals.append(parallel.started(exchange))
    y = x.new_empty((group.size * rows, weight.shape[1]))
    if keep:
        blocks[group.rank].copy_(x)
    _matmul(x, weight, bias, out=y[group.rank * rows : (group.rank + 1) * rows])
    for (_, _, spans), arrival in zip(plan, arrivals, strict=True):
        arrival.wait()
        for first, stop in spans:
            span = slice(first * rows, stop * rows)
            _matmul(gathered[span], weight, bias, out=y[span])
    return y, gathered


def matmul_reduce(parallel: TensorParallel, x: Tensor, weight: Weight) -> Tensor:
    """This rank's tokens of the sum over the ranks of x @ weight."""
    if not parallel.rounds:
        return parallel.reduce(plain.matmul(x, weight))  # type: ignore[arg-type]
    if parallel.sequence_parallel:
        return _matmul_reduce_scatter(parallel, x, weight)
    return _matmul_all_reduce(parallel, x, weight)


def _matmul_reduce_scatter(parallel: TensorParallel, x: Tensor, weight: Weight) -> Tensor:
    group = parallel.group
    rows, sends = x.shape[0] // group.size, []
    partial = x.new_empty((x.shape[0], weight.shape[1]))
    terms = x.new_empty((group.size, rows, weight.shape[1]))  # Each rank's, for our tokens.
    outgoing, incoming = partial.chunk(group.size), terms.unbind()
    for ahead, behind, spans in plan_rounds(group.rank, group.size, parallel.rounds):
        for first, stop in spans:
            span = slice(first * rows, stop * rows)
            _matmul(x[span], weight, out=partial[span])
        exchange = group.start_exchange(
            {r: outgoing[r] for r in ahead}, {r: incoming[r] for r in behind}
        )
        sends.append(parallel.started(exchange))
    _matmul(x[group.rank * rows : (group.rank + 1) * rows], weight, out=incoming[group.rank])
    for send in sends:
        send.wait()
    return terms.sum(0)  # In fp32, where a ring would round after every rank.


def _matmul_all_reduce(parallel: TensorParallel, x: Tensor, weight: Weight) -> Tensor:
    """Every row needs every rank, so nothing is left to hide the last piece's all-reduce."""
    y, count = x.new_empty((x.shape[0], weight.shape[1])), parallel.rounds + 1
    reductions = [
        parallel.start_reduce(_matmul(rows, weight, out=piece))[1]
        for rows, piece in zip(x.chunk(count), y.chunk(count), strict=True)
    ]
    for reduction in reductions:
        reduction.wait()
    return y
