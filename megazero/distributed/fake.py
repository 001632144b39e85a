"""One rank of a world that does not exist. Its operations are counted, and go nowhere."""

from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta

import torch
from torch import Tensor

from megazero.config.layout import LayoutConfig
from megazero.distributed.topology import GroupKey, Topology
from megazero.distributed.transport import Reduction, Transport
from megazero.distributed.watchdog.watchdog import Watchdog
from megazero.distributed.work import Work
from megazero.errors import UsageError


class FakeTopology(Topology):
    """Its device is meta, and its `comm_stats` forget nothing."""

    def __init__(self, layout: LayoutConfig, rank: int = 0) -> None:
        size = layout.world_size
        if rank not in range(size):
            raise UsageError(
                f"a world of {size} has no rank {rank}; choose one from 0 to {size - 1}, "
                "or enlarge the world with --nproc or --data-parallel-size"
            )
        self._place = rank, size
        super().__init__(order=layout.order, timeout=None, expert=layout.expert, **layout.sizes)
        self.comm_stats.recent = deque()

    def _join(self, timeout: timedelta | None) -> tuple[int, int, torch.device, Watchdog]:
        return *self._place, torch.device("meta"), Watchdog()

    def _uses_nccl(self, on_host: bool) -> bool:
        return False

    def _connect(self, key: GroupKey) -> Transport | None:
        own = next((sorted(ranks) for ranks in key.partition if self._rank in ranks), None)
        return _Echo(own.index(self._rank), len(own)) if own else None


class _Echo(Transport):
    """Holds buffers as long as NCCL would. Any values that peers send are this rank's own."""

    def __init__(self, rank: int, size: int) -> None:
        self.device, self.rank, self.size = torch.device("cpu"), rank, size

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work:
        return Work(buffers=tensor)

    def all_gather(self, full: Tensor, shard: Tensor) -> Work:
        if not full.is_meta:
            full.copy_(shard.repeat(self.size))
        return Work(buffers=(full, shard))

    def reduce_scatter(self, shard: Tensor, full: Tensor) -> Work:
        return Work(buffers=(full, shard))

    def all_to_all(
        self, output: Tensor, source: Tensor, output_splits: Sequence[int], splits: Sequence[int]
    ) -> Work:
        """A peer returns what it was sent, so split sizes that are exchanged fit each other."""
        if not output.is_meta:
            received = output.zero_().split(list(output_splits) or len(output) // self.size)
            sent = source.split(list(splits) or len(source) // self.size)
            for theirs, ours in zip(received, sent, strict=True):
                theirs[: len(ours)].copy_(ours[: len(theirs)])
        return Work(buffers=(output, source))

    def broadcast(self, tensor: Tensor, root: int) -> Work:
        return Work(buffers=tensor)

    def send(self, tensor: Tensor, peer: int) -> Work:
        return Work(buffers=tensor)

    def receive(self, tensor: Tensor, peer: int) -> Work:
        return Work(buffers=tensor)

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Work:
        return Work(buffers=(sends, receives))
