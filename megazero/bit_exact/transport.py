"""The collectives of the N slices, carried by the tensor-parallel ranks that run them."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megazero.bit_exact.lockstep import Lockstep
from megazero.distributed.comm_stats import CommStats
from megazero.distributed.group import Group
from megazero.distributed.transport import Reduction, Transport
from megazero.distributed.work import Work

_Buffers = Sequence[tuple[Tensor, Tensor]]  # Each of this rank's slices' full tensor and shard.


def slice_groups(ranks: Group, lockstep: Lockstep) -> list[Group]:
    """The group of all N slices, as each of this rank's sees it."""
    if ranks.size * lockstep.count == 1:
        return [ranks]
    if ranks.device.type == "cuda":  # NCCL takes its memory for an all-to-all at the first one.
        ranks.all_to_all(torch.zeros(ranks.size, device=ranks.device)).tolist()
    transports = (_SliceTransport(ranks, lockstep, index) for index in range(lockstep.count))
    return [Group("slices", transport, CommStats()) for transport in transports]


class _SliceTransport(Transport):
    """The backend only moves terms. The slice that keeps a sum adds all N of them in one call."""

    def __init__(self, ranks: Group, lockstep: Lockstep, index: int) -> None:
        self.device = ranks.device
        self.rank, self.size = ranks.rank * lockstep.count + index, ranks.size * lockstep.count
        self._ranks, self._meet = ranks, partial(lockstep.meet, index)

    def all_gather(self, full: Tensor, shard: Tensor) -> Work:
        return self._meet(f"an all-gather of {len(full)}", (full, shard), self._gather)

    def reduce_scatter(self, shard: Tensor, full: Tensor, reduction: Reduction = "sum") -> Work:
        place = f"a reduce-scatter of {len(full)}"
        return self._meet(place, (full, shard), partial(self._reduce, reduction))

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work:
        full = F.pad(tensor, (0, -len(tensor) % self.size))
        shard = full.new_empty(len(full) // self.size)
        self.reduce_scatter(shard, full, reduction).wait()
        return self.all_gather(full, shard).then(lambda: tensor.copy_(full[: len(tensor)]))

    def _gather(self, buffers: _Buffers) -> Work:
        (first, *others), shards = zip(*buffers, strict=True)
        work = self._ranks.start_all_gather(first, torch.cat(shards) if others else shards[0])
        return work.then(lambda: [full.copy_(first) for full in others])

    def _reduce(self, reduction: Reduction, buffers: _Buffers) -> Work:
        ranks, own = self._ranks.size, len(buffers)
        parts = [full.view(ranks, own, -1) for full, _ in buffers]
        # [to rank, to its slice, from our slice, elements]
        sent = torch.stack(parts, dim=2) if own > 1 else parts[0].unsqueeze(2)
        received = torch.empty_like(sent)  # [from rank, to our slice, from its slice, elements]

        def add_up() -> None:
            for index, (_, shard) in enumerate(buffers):
                terms = received[:, index].contiguous().view(self.size, -1)
                (torch.sum if reduction == "sum" else torch.amax)(terms, 0, out=shard)

        return self._ranks.start_all_to_all(received, sent).then(add_up)
