"""ZeRO's collectives for a model whose every use of a unit is known before the step starts."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from megazero.zero.saved import save_by_reference
from megazero.zero.state import ShardedState
from megazero.zero.unit import Unit

# A unit stays gathered if one of the next so many reads wants it, as where forward turns into
# backward. With the prefetch, no more than that many and the current one are ever whole.
_REUSE_WINDOW = 2


@dataclass(frozen=True)
class Visit:
    """One piece of compute."""

    reads: tuple[Unit, ...] = ()  # Needs their parameters.
    writes: tuple[Unit, ...] = ()  # Adds to their gradients.
    completes: tuple[Unit, ...] = ()  # Those of `writes` that this micro-batch has finished with.


class StaticOrder:
    """Walks through a step's visits. All data-parallel ranks have the same list, so none votes."""

    def __init__(self, state: ShardedState, visits: Sequence[Visit]) -> None:
        self._state = state
        self._visits = visits
        self._position = 0
        self._readers = [index for index, visit in enumerate(visits) if visit.reads]
        self._last_write = {unit: i for i, visit in enumerate(visits) for unit in visit.writes}

    @contextmanager
    def next_visit(self) -> Iterator[None]:
        index, visit = self._position, self._visits[self._position]
        self._position += 1
        following = bisect.bisect_right(self._readers, index)
        soon = [self._visits[i].reads for i in self._readers[following : following + _REUSE_WINDOW]]

        prefetched = soon[0] if soon and self._state.placement.config.overlap else ()
        for unit in (*visit.reads, *prefetched):
            unit.parameters.start_gather()
        for unit in visit.reads:
            unit.parameters.wait()
        for unit in visit.writes:
            unit.gradients.open()

        borrowed = [unit for unit in visit.reads if not unit.parameters.resident]
        with save_by_reference(lambda: borrowed, _expect_whole) if borrowed else nullcontext():
            yield

        for unit in borrowed:
            if not any(unit in reads for reads in soon):
                unit.parameters.release()
        for unit in visit.completes:
            last = self._last_write[unit] == index
            if last or not unit.gradients.resident:
                self._state.reductions.start(unit, last=last)


def _expect_whole(unit: Unit) -> None:
    assert unit.parameters.whole is not None, f"{unit} is read by a visit that did not declare it"
