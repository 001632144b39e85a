"""The gradient reductions in flight."""

from collections import deque
from collections.abc import Iterable

from megazero.distributed.work import Work
from megazero.zero.param_group import FlatParamGroup


class Reductions:
    """The ranks that hold a unit must make the same calls in the same order."""

    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        self._scatters: deque[tuple[FlatParamGroup, Work, bool]] = deque()
        self._replica_sums: dict[FlatParamGroup, Work] = {}

    def start(self, unit: FlatParamGroup, *, last: bool) -> None:
        """Reduce the unit's open gradient. After the step's `last`, its replicas are summed."""
        # A buffer that is not persistent costs memory: keep one in flight, behind the one that
        # backward fills.
        self._finish_scatters(leave=3 if unit.gradients.persistent else 0)
        self._scatters.append((unit, unit.gradients.start_reduce(), last))
        if not self._overlap or unit.placement.shards.size == 1:
            self._finish_scatters()
        if not self._overlap:
            self._finish_replica_sums()

    def finish(self, units: Iterable[FlatParamGroup]) -> None:
        """Afterwards each shard holds the sum over all ranks that hold its unit."""
        self._finish_scatters()
        for unit in units:
            if unit.has_gradient and not unit.gradients.summed_over_replicas:
                self._replica_sums[unit] = unit.gradients.start_replica_sum()
        self._finish_replica_sums()

    def free_buffers(self) -> None:
        """Await the reductions that no collective follows. One rank may call it alone."""
        if not any(last for *_, last in self._scatters):
            self._finish_scatters()

    def _finish_scatters(self, leave: int = 0) -> None:
        while len(self._scatters) > leave:
            unit, scatter, last = self._scatters.popleft()
            self._replica_sums.pop(unit, Work()).wait()  # It owns the shard.
            scatter.wait()
            if last:
                self._replica_sums[unit] = unit.gradients.start_replica_sum()

    def _finish_replica_sums(self) -> None:
        for work in self._replica_sums.values():
            work.wait()
        self._replica_sums.clear()
