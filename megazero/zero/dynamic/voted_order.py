"""ZeRO's collectives for ranks that take paths of their own through a model.

Any rank can join a unit's collective at any time, by sending its shard or by adding what gradient
it has. So all data-parallel ranks run one queue of collectives, which votes refill.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum

import torch

from megazero.config.values import listing
from megazero.distributed.work import Work
from megazero.errors import RunError
from megazero.zero.dynamic.vote import Vote, vote_group
from megazero.zero.param_group import FlatParamGroup
from megazero.zero.state import ShardedState

_GATHER, _REDUCE, _REDUCE_LAST = _MOVES = range(3)
_TRACE_BITS = 60


class ModelPass(IntEnum):
    """The kinds of pass over a model. Each has a plan of its own."""

    NONE = 0
    EVALUATION = 1
    FORWARD = 2
    BACKWARD = 3
    LAST_BACKWARD = 4


class Fence(IntEnum):
    """Where a rank waits for the others.

    Ranks at a later fence go on serving those at an earlier one, so each may run any number of
    passes. From STEP on, all must be at the same fence.
    """

    FORWARD = 0
    BACKWARD = 1
    STEP = 2
    JOIN = 3
    GATHERED_PARAMETERS = 4
    FULL_STATE_DICT = 5
    FULL_GRADIENTS = 6
    GRAD_NORMS = 7
    SAVE_CHECKPOINT = 8
    LOAD_CHECKPOINT = 9
    DISCARD_GRADIENTS = 10
    SAFE_GET_OR_SET = 11
    SET_TRAIN_BATCH_SIZE = 12


class VotedOrder:
    """The queue is the same with and without overlap, so that both give the same bits."""

    def __init__(self, state: ShardedState) -> None:
        self._state = state
        self._numbers = {unit: number for number, unit in enumerate(state.units)}
        self._vote = Vote(
            vote_group(state.placement.topology),
            {
                "operations": len(_MOVES) * len(state.units),
                "plans": len(ModelPass),
                "fences": len(Fence),
                "passes": len(ModelPass),
                "trace": 2 * _TRACE_BITS,
                # Each parameter, and one flag of the caller's.
                "used": sum(len(unit.sharded_params) for unit in state.units) + 1,
            },
        )
        self.gathered: set[FlatParamGroup] = set()  # Asked for by this rank, and not yet released.
        self._queue: deque[int] = deque()
        self._prefetched: FlatParamGroup | None = None  # Prefetched, and not yet asked for.
        self._served_gather = Work()
        self._pass = ModelPass.NONE
        self._trace: list[int] = []  # What this rank has asked for in this pass.
        # These two change only at a fence, and on all ranks alike.
        self._last_traces: dict[ModelPass, list[int] | None] = {}
        self._plans: dict[ModelPass, list[int]] = {}

    def begin(self, kind: ModelPass) -> None:
        self._pass, self._trace = kind, []

    def gather(self, unit: FlatParamGroup) -> None:
        """Afterwards the unit is unsharded, until `release`."""
        if unit in self.gathered:
            return
        operation = self._operation(unit, _GATHER)
        if self._prefetched is unit:
            self._trace.append(operation)
            self._prefetched = None
        else:
            self._drop_prefetched()
            self._need(operation)
        self.gathered.add(unit)
        if self._queue and self._queue[0] % len(_MOVES) == _GATHER:
            self._prefetched = self._state.units[self._queue[0] // len(_MOVES)]
            self._start(self._queue.popleft(), wanted=True)
        unit.parameters.wait()

    def release(self, unit: FlatParamGroup) -> None:
        self.gathered.discard(unit)
        if unit is not self._prefetched:
            unit.parameters.release()

    def reduce(self, unit: FlatParamGroup, *, last: bool) -> None:
        """Start the reduction of the unit's open gradient; `last` in the step's last backward."""
        self._need(self._operation(unit, _REDUCE_LAST if last else _REDUCE))

    def fence(self, fence: Fence, used: Iterable[int] = ()) -> list[int]:
        """Serve the other ranks until they too are at a fence. Returns the union of `used`."""
        self._drop_prefetched()
        used = list(used)
        while True:
            self._serve_queue()
            tally = self._cast(fences=[fence], passes=[self._pass], trace=self._bits(), used=used)
            if tally["operations"] or tally["plans"]:
                continue
            self._served_gather.wait()
            self._learn(tally)
            self.begin(ModelPass.NONE)
            earliest, *later = map(Fence, tally["fences"])
            if later and earliest >= Fence.STEP:
                calls = listing((call.name.lower() for call in (earliest, *later)), "and")
                raise RunError(
                    f"data-parallel ranks are in different calls: {calls}. "
                    "Every rank must make each of these calls, in the same order"
                )
            if fence is earliest:
                return tally["used"]

    def _operation(self, unit: FlatParamGroup, move: int) -> int:
        return self._numbers[unit] * len(_MOVES) + move

    def _need(self, operation: int) -> None:
        planned = not self._trace and self._plans.get(self._pass, [])[:1] == [operation]
        self._trace.append(operation)
        if operation not in self._queue:
            self._serve_queue()
            if not planned:
                self._cast(operations=[operation])
                return
            self._cast(plans=[self._pass])
        while (head := self._queue.popleft()) != operation:
            self._start(head, wanted=False)
        self._start(operation, wanted=True)

    def _serve_queue(self) -> None:
        while self._queue:
            self._start(self._queue.popleft(), wanted=False)

    def _cast(self, operations: Sequence[int] = (), **rest: Iterable[int]) -> dict[str, list[int]]:
        """Vote, with the queue empty. Single operations start at once: a rank waits for each."""
        tally = self._vote.cast(operations=operations, **rest)
        for operation in tally["operations"]:
            self._start(operation, wanted=operation in operations)
        for kind in tally["plans"]:
            self._queue += self._plans[ModelPass(kind)]
        return tally

    @torch.inference_mode(False)  # The buffers outlive the caller's mode.
    def _start(self, operation: int, *, wanted: bool) -> None:
        number, move = divmod(operation, len(_MOVES))
        unit = self._state.units[number]
        if move != _GATHER:
            self._state.reductions.start({unit: move == _REDUCE_LAST})
            return
        if wanted and unit.parameters.unsharded is None:
            unit.parameters.start_gather()
        else:
            self._served_gather.wait()
            self._served_gather = unit.parameters.start_serving_gather()
        if not self._state.placement.config.overlap:
            self._served_gather.wait()
            unit.parameters.wait()

    def _drop_prefetched(self) -> None:
        unit, self._prefetched = self._prefetched, None
        if unit is not None and unit not in self.gathered:
            unit.parameters.release()

    def _bits(self) -> list[int]:
        """The trace's hash, each bit as one of two answers: the union shows any difference."""
        if self._pass is ModelPass.NONE:
            return []
        hashed = hash((int(self._pass), *self._trace))  # Of integers: the same in every process.
        return [2 * bit + (hashed >> bit & 1) for bit in range(_TRACE_BITS)]

    def _learn(self, tally: Mapping[str, list[int]]) -> None:
        """Plan a pass only while it repeats on all ranks: a wrong plan costs collectives."""
        kinds = {ModelPass(kind) for kind in tally["passes"]}
        if len(tally["trace"]) > _TRACE_BITS:
            for kind in kinds - {ModelPass.NONE}:
                self._last_traces[kind], self._plans[kind] = None, []
        elif ModelPass.NONE not in kinds:  # An idle rank has not seen the trace.
            repeated = self._last_traces.get(self._pass, self._trace) == self._trace
            self._last_traces[self._pass] = self._trace
            self._plans[self._pass] = _with_prefetch(self._trace) if repeated else []


def _with_prefetch(trace: Sequence[int]) -> list[int]:
    """Move each all-gather up behind the one before it, ahead of the reductions between them."""
    plan: list[int] = []
    held_back: list[int] | None = None
    for operation in trace:
        if operation % len(_MOVES) == _GATHER:
            plan += [operation, *(held_back or ())]
            held_back = []
        else:
            (plan if held_back is None else held_back).append(operation)
    return plan + (held_back or [])
