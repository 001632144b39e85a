"""How a group's operations map onto torch.distributed. All ranks here are group-local."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from megazero.distributed.devices import uses_nccl
from megazero.distributed.work import Work

Reduction = Literal["sum", "max"]

_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


class Transport:
    """The backend's own collectives. Tensors are flat and contiguous.

    It calls the process group itself: torch.distributed's functions repeat `Group`'s checks, in a
    dozen Python calls an operation.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup,
        device: torch.device,
        links: Mapping[int, dist.ProcessGroup] | None = None,
    ) -> None:
        """`links` are NCCL groups of two, by peer, that carry the messages to and from it."""
        self.device = device
        self.rank = process_group.rank()
        self.size = process_group.size()
        self._group: Any = process_group
        self._links: Mapping[int, Any] = links or {}
        self._nccl = uses_nccl(device, process_group)
        blocking = any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT)
        self._gives_receipts = self._nccl and not blocking
        self._reductions = {"sum": dist.AllreduceOptions(), "max": dist.AllreduceOptions()}
        self._reductions["max"].reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._all_to_all_options = dist.AllToAllOptions()
        # torch 2.13 renamed these.
        group: Any = process_group
        self._all_gather = getattr(group, "all_gather_single", None) or group._allgather_base
        self._reduce_scatter = (
            getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
        )
        self._all_to_all = getattr(group, "all_to_all_single", None) or group.alltoall_base

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work:
        return self._work(self._group.allreduce([tensor], self._reductions[reduction]), tensor)

    def all_gather(self, full: Tensor, shard: Tensor) -> Work:
        return self._work(self._all_gather(full, shard), (full, shard))

    def reduce_scatter(self, shard: Tensor, full: Tensor) -> Work:
        return self._work(self._reduce_scatter(shard, full), (full, shard))

    def all_to_all(
        self, output: Tensor, source: Tensor, output_splits: Sequence[int], splits: Sequence[int]
    ) -> Work:
        """The splits count elements, and are empty where they are equal."""
        work = self._all_to_all(output, source, output_splits, splits, self._all_to_all_options)
        return self._work(work, (output, source))

    def broadcast(self, tensor: Tensor, root: int) -> Work:
        work = dist.broadcast(tensor, group=self._group, group_src=root, async_op=True)
        return self._work(work, tensor)

    def send(self, tensor: Tensor, peer: int) -> Work:
        if peer in self._links:  # In a link, the lower rank of the two is 0.
            return self._batch(self._links[peer], {int(peer > self.rank): tensor}, {})
        return self._work(self._group.send([tensor], peer, 0), tensor)

    def receive(self, tensor: Tensor, peer: int) -> Work:
        if peer in self._links:
            return self._batch(self._links[peer], {}, {int(peer > self.rank): tensor})
        return self._work(self._group.recv([tensor], peer, 0), tensor)

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Work:
        if self._nccl:
            return self._batch(self._group, sends, receives)
        works = [self._group.recv([tensor], peer, 0) for peer, tensor in receives.items()]
        works += [self._group.send([tensor], peer, 0) for peer, tensor in sends.items()]
        return Work(*[work.wait for work in works], buffers=(sends, receives))

    def _batch(
        self, group: Any, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> Work:
        """As `batch_isend_irecv`: one NCCL kernel, on the group's own communicator and stream."""
        group._start_coalescing(self.device)
        try:
            for peer in receives:
                group.recv([receives[peer]], peer, 0)
            for peer in sends:
                group.send([sends[peer]], peer, 0)
        finally:
            work = group._end_coalescing(self.device)
        return self._work(work, (sends, receives))

    def _work(self, work: Any, buffers: object) -> Work:
        # c10d's own thread completes this future once the GPU has finished. Keeping the work to
        # ask it would keep its output in memory, and the question is a CUDA call, which can hang.
        receipt = work.get_future_result() if self._gives_receipts else None
        return Work(work.wait, buffers=buffers, receipt=receipt)


class ExchangeTransport(Transport):
    """For gloo on the CPU, whose all-gather and reduce-scatter copy their buffers before sending.

    Here each rank sends every peer just the slice that it needs, straight from where it lies.
    """

    def all_gather(self, full: Tensor, shard: Tensor) -> Work:
        slices = full.view(self.size, -1)
        transfers = [self.receive(slices[peer], peer) for peer in self._peers()]
        transfers += [self.send(shard, peer) for peer in self._peers()]
        if shard.data_ptr() != slices[self.rank].data_ptr():
            slices[self.rank].copy_(shard)
        return Work(*(transfer.wait for transfer in transfers))

    def reduce_scatter(self, shard: Tensor, full: Tensor) -> Work:
        slices = full.view(self.size, -1)
        # The first slice arrives where the sum goes, unless that holds this rank's own.
        in_place = shard.data_ptr() == slices[self.rank].data_ptr()
        received = [] if in_place else [shard]
        received += [torch.empty_like(shard) for _ in self._peers()[len(received) :]]
        transfers = [self.receive(*pair) for pair in zip(received, self._peers(), strict=True)]
        transfers += [self.send(slices[peer], peer) for peer in self._peers()]

        def add_up() -> None:
            torch.add(slices[self.rank], received[0], out=shard)
            for other in received[1:]:
                shard.add_(other)

        return Work(*(transfer.wait for transfer in transfers), add_up)

    def _peers(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]
