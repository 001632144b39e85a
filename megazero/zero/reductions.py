"""The gradient reductions in flight."""

from collections import deque
from collections.abc import Iterable, Mapping

from megazero.distributed.work import Work
from megazero.zero.param_group import FlatParamGroup


class Reductions:
    """The ranks that hold a unit must make the same calls in the same order."""

    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        self._scatters: deque[tuple[FlatParamGroup, Work, bool]] = deque()
        self._replica_sums: dict[FlatParamGroup, Work] = {}

    def start(self, units: Mapping[FlatParamGroup, bool]) -> None:
        """Reduce a layer's open gradients. True marks a unit's last reduction in the step.

        After that one, its replicas are summed.
        """
        # Buffers that are not persistent cost memory: keep one layer's in flight, behind those
        # that backward fills.
        if any(not unit.gradients.persistent for unit in units):
            self._finish_scatters()
        for unit, last in units.items():
            if unit.placement.shards.size == 1:  # There is nothing to send, or to wait for.
                self._finish_scatter(unit, unit.gradients.start_reduce(), last)
                continue
            if unit.gradients.persistent:
                self._finish_scatters(leave=3)
            self._scatters.append((unit, unit.gradients.start_reduce(), last))
        if not self._overlap:
            self._finish_scatters()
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
            self._finish_scatter(*self._scatters.popleft())

    def _finish_scatter(self, unit: FlatParamGroup, scatter: Work, last: bool) -> None:
        self._replica_sums.pop(unit, Work()).wait()  # It owns the shard.
        scatter.wait()
        if last:
            self._replica_sums[unit] = unit.gradients.start_replica_sum()

    def _finish_replica_sums(self) -> None:
        for work in self._replica_sums.values():
            work.wait()
        self._replica_sums.clear()
