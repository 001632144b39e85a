"""Applies a function to each logical matrix of the gradient, however the ranks have cut it.

Each matrix has one worker among the ranks of its pipeline stage. Its pieces go there by all-to-all,
and the result's pieces come back the same way. The worker deals only with its own HSDP replica, and
the others get the result from a sum in which they hold zeros. Every rank derives the same plan from
the layout, so no sizes are sent.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from megazero.config.axes import EXPERT, zero_axes
from megazero.distributed.topology import Topology
from megazero.optim.matrices import Matrix
from megazero.sharding.boxes import Box, chunks_of
from megazero.sharding.spec import ParamSpec
from megazero.zero.param_group import FlatParamGroup, Placement

# A worker takes this many elements at a time, or those of the largest matrix.
ROUND_ELEMENTS = 2**25
Function = Callable[[Tensor], Tensor]  # Of [matrices, rows, columns], which it may overwrite.


class Task(NamedTuple):
    """One parameter."""

    unit: FlatParamGroup
    number: int  # In its unit.
    function: Function
    scale: Callable[[int, int], float]  # Multiplies the result, by the matrix's rows and columns.


class _Place(NamedTuple):
    """A rank's, for the units of one placement."""

    replica: int
    shard: int
    tensor: int
    expert: int


class _Piece(NamedTuple):
    """A box of a matrix that a rank holds. Both ends of a message sort its pieces alike."""

    peer: int
    matrix: int
    box: Box
    first_copy: bool  # Of the tensor-parallel ranks that hold it, only the first sends it.

    @property
    def order(self) -> tuple[int, int, tuple[int, ...]]:
        return self.peer, self.matrix, self.box.start


@dataclass
class _Round:
    held: list[tuple[_Piece, Tensor, float]] = field(default_factory=list)  # With view and scale.
    worked: list[_Piece] = field(default_factory=list)
    batches: dict[tuple[Function, tuple[int, int]], list[int]] = field(default_factory=dict)


def iteration_flops(shape: tuple[int, int]) -> int:
    """Of one Newton-Schulz step: the Gram matrix, its square, and the product with the matrix."""
    short, long = sorted(shape)
    return 2 * short**2 * (2 * long + short)


def share_out(shapes: Sequence[tuple[int, int]], ranks: int) -> list[tuple[int, int]]:
    """Each matrix's worker and round: the costliest first, to whoever has least to do."""
    costs = [iteration_flops(shape) for shape in shapes]
    workers = [(0, rank, 0, 0) for rank in range(ranks)]  # Cost, rank, round, its elements.
    shares = [(0, 0)] * len(shapes)
    # All wait for a round's slowest worker, so the others fill the time of the largest matrix.
    most = max([ROUND_ELEMENTS, *(rows * columns for rows, columns in shapes)])
    for number in sorted(range(len(shapes)), key=lambda n: (-costs[n], shapes[n])):
        cost, rank, turn, elements = workers[0]
        size = shapes[number][0] * shapes[number][1]
        if elements and elements + size > most:
            turn, elements = turn + 1, 0
        heapq.heapreplace(workers, (cost + costs[number], rank, turn, elements + size))
        shares[number] = rank, turn
    return shares


class WholeMatrices:
    def __init__(
        self,
        topology: Topology,
        matrices_of: Callable[[ParamSpec], list[Matrix]],
        dtype: torch.dtype,
    ) -> None:
        """Collective. The matrices travel, and are given to the function, in `dtype`."""
        self._topology, self._matrices_of, self._dtype = topology, matrices_of, dtype
        axes = "tensor", *zero_axes()
        self._group = topology.flatten("muon", axes, own_communicator=True)
        self._ranks = next(x for x in topology.grid.lines(*axes) if topology.world.rank in x)
        self._places: dict[tuple[str, ...], list[_Place]] = {}
        self._plan(())

    def transform(self, tasks: tuple[Task, ...]) -> None:
        """Collective. Replaces these parameters' gradients."""
        if tasks != self._tasks:
            self._plan(tasks)
        for turn in self._rounds:
            self._run(turn)
        if self._foreign:
            torch._foreach_zero_(self._foreign)
        units = dict.fromkeys(task.unit for task in tasks)
        for work in [u.placement.replicas.start_all_reduce(u.gradients.shard) for u in units]:
            work.wait()

    def _run(self, turn: _Round) -> None:
        stacks = {
            key: torch.empty((len(own), *key[1]), dtype=self._dtype, device=self._topology.device)
            for key, own in turn.batches.items()
        }

        def views(pieces: Sequence[_Piece]) -> list[tuple[_Piece, Tensor]]:
            whole = {
                number: matrix.view(self._matrices[number].box.shape)
                for key, numbers in turn.batches.items()
                for number, matrix in zip(numbers, stacks[key], strict=True)
            }
            return [
                (x, whole[x.matrix][x.box.within(self._matrices[x.matrix].box).slices])
                for x in pieces
            ]

        held = [(piece, view) for piece, view, _ in turn.held]
        firsts = [piece for piece in turn.worked if piece.first_copy]
        self._exchange([each for each in held if each[0].first_copy], views(firsts))
        for (function, _), stack in stacks.items():
            stack.copy_(function(stack))
        self._exchange(views(turn.worked), held)
        if held:
            torch._foreach_mul_([view for _, view in held], [scale for *_, scale in turn.held])

    def _exchange(
        self, sent: list[tuple[_Piece, Tensor]], received: list[tuple[_Piece, Tensor]]
    ) -> None:
        def buffer(pieces: list[tuple[_Piece, Tensor]]) -> tuple[Tensor, list[int], list[Tensor]]:
            sizes, by_peer = [view.numel() for _, view in pieces], [0] * self._group.size
            for (piece, _), size in zip(pieces, sizes, strict=True):
                by_peer[piece.peer] += size
            flat = torch.empty(sum(sizes), dtype=self._dtype, device=self._topology.device)
            parts = zip(flat.split(sizes), pieces, strict=True)
            return flat, by_peer, [part.view(view.shape) for part, (_, view) in parts]

        source, splits, outgoing = buffer(sent)
        if sent:
            torch._foreach_copy_(outgoing, [view for _, view in sent])
        target, target_splits, incoming = buffer(received)
        self._group.start_all_to_all(target, source, target_splits, splits).wait()
        if received:
            torch._foreach_copy_([view for _, view in received], incoming)

    def _plan(self, tasks: tuple[Task, ...]) -> None:
        by_task = [self._matrices_of(task.unit.specs[task.number]) for task in tasks]
        self._tasks: tuple[Task, ...] = tasks
        self._matrices: list[Matrix] = [matrix for own in by_task for matrix in own]
        shares = share_out([matrix.shape for matrix in self._matrices], self._group.size)
        count = max((turn + 1 for _, turn in shares), default=0)
        self._rounds: list[_Round] = [_Round() for _ in range(count)]
        self._foreign: list[Tensor] = []  # What other replicas work on.
        numbers, rank = iter(range(len(shares))), self._group.rank
        for task, matrices in zip(tasks, by_task, strict=True):
            unit, places = task.unit, self._places_in(task.unit.placement)
            spec = unit.specs[task.number]
            chunks = [x for x in unit.local_chunks(unit.gradients.shard) if x.spec is spec]
            for matrix, number in zip(matrices, numbers, strict=False):
                worker, turn = shares[number][0], self._rounds[shares[number][1]]
                for chunk in chunks:
                    if box := chunk.box.overlap(matrix.box):
                        view = chunk.view[box.within(chunk.box).slices]
                        if places[worker].replica != places[rank].replica:
                            self._foreign.append(view)
                            continue
                        piece = _Piece(worker, number, box, chunk.first_copy)
                        turn.held.append((piece, view, task.scale(*matrix.shape)))
                if worker == rank:
                    turn.worked += self._pieces(task, number)
                    turn.batches.setdefault((task.function, matrix.shape), []).append(number)
        for turn in self._rounds:
            turn.held.sort(key=lambda each: each[0].order)
            turn.worked.sort(key=lambda piece: piece.order)

    def _pieces(self, task: Task, number: int) -> Iterator[_Piece]:
        """Of a matrix, on all the ranks of this one's replica."""
        layout, spec = task.unit.layout, task.unit.specs[task.number]
        places, wanted = self._places_in(task.unit.placement), self._matrices[number].box
        size = task.unit.sharded_params[task.number].param.numel()
        for peer, place in enumerate(places):
            first = place.shard * layout.shard_size - layout.offsets[task.number]
            start, stop = max(0, first), min(size, first + layout.shard_size)
            if start >= stop or place.replica != places[self._group.rank].replica:
                continue
            theirs = spec
            if count := len(spec.own_experts or ()):
                if wanted.start[0] // count != place.expert:
                    continue
                first = place.expert * count
                theirs = replace(spec, own_experts=range(first, first + count))
            nothing = torch.empty(1, device="cpu").expand(stop - start)  # Only the boxes matter.
            for chunk in chunks_of(
                theirs, place.tensor, self._topology.tensor.size, nothing, start
            ):
                if box := chunk.box.overlap(wanted):
                    yield _Piece(peer, number, box, chunk.first_copy)

    def _places_in(self, placement: Placement) -> list[_Place]:
        """By rank in the stage."""
        if placement.axes not in self._places:
            numbers: dict[int, list[int]] = defaultdict(list)
            for axes in (placement.axes, ["tensor"], [EXPERT]):
                for line in self._topology.grid.lines(*axes):
                    for number, rank in enumerate(line):
                        numbers[rank].append(number)
            self._places[placement.axes] = [
                _Place(*divmod(holder, placement.shards.size), tensor, expert)
                for holder, tensor, expert in (numbers[rank] for rank in self._ranks)
            ]
        return self._places[placement.axes]
