"""ZeRO's collectives for a model whose every use of a unit is known before the step starts."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from megazero.zero.param_group import FlatParamGroup
from megazero.zero.saved import save_by_reference
from megazero.zero.state import ShardedState

# A unit stays gathered if one of the next N reads wants it, as where forward turns into backward.
# With the prefetch, only the units of those reads and of the current one are ever unsharded.
_REUSE_WINDOW = 2


@dataclass(frozen=True)
class ParamAccess:
    """One piece of compute."""

    reads: tuple[FlatParamGroup, ...] = ()  # Needs their parameters.
    writes: tuple[FlatParamGroup, ...] = ()  # Adds to their gradients.
    # Those of `writes` that this micro-batch has finished with.
    completes: tuple[FlatParamGroup, ...] = ()


class StaticPrefetcher:
    """Prefetches along a step's accesses. All data-parallel ranks have the same list."""

    def __init__(self, state: ShardedState, accesses: Sequence[ParamAccess]) -> None:
        self._state = state
        self._accesses = accesses
        self._position = 0
        self._readers = [index for index, access in enumerate(accesses) if access.reads]
        self._last_write = {unit: i for i, access in enumerate(accesses) for unit in access.writes}

    @contextmanager
    def next_access(self) -> Iterator[None]:
        index, access = self._position, self._accesses[self._position]
        self._position += 1
        following = bisect.bisect_right(self._readers, index)
        soon = [
            self._accesses[i].reads for i in self._readers[following : following + _REUSE_WINDOW]
        ]

        prefetched = soon[0] if soon and self._state.placement.config.overlap else ()
        for unit in (*access.reads, *prefetched):
            unit.parameters.start_gather()
        for unit in access.reads:
            unit.parameters.wait()
        for unit in access.writes:
            unit.gradients.open()

        transient = [unit for unit in access.reads if not unit.parameters.persistent]
        if transient:
            with save_by_reference(lambda: transient, _expect_unsharded):
                yield
        else:
            yield

        for unit in transient:
            if not any(unit in reads for reads in soon):
                unit.parameters.release()
        due = {
            unit: last
            for unit in access.completes
            if (last := self._last_write[unit] == index) or not unit.gradients.persistent
        }
        if due:
            self._state.reductions.start(due)


def _expect_unsharded(unit: FlatParamGroup) -> None:
    assert unit.parameters.unsharded is not None, (
        f"{unit} is read by an access that did not declare it"
    )
