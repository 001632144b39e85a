"""How a group's operations map onto torch.distributed. All ranks here are group-local."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from megazero.distributed.watchdog.receipt import receipt
from megazero.distributed.work import Work

Reduction = Literal["sum", "max"]

_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}
# torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _pending(work: Any, *buffers: Tensor) -> Work:
    return Work(work.wait, buffers=buffers, receipt=receipt(work, buffers[0]))


class Transport:
    """The backend's own collectives. Tensors are flat and contiguous."""

    def __init__(self, process_group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = process_group
        self.device = device
        self.rank = process_group.rank()
        self.size = process_group.size()

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work:
        work = dist.all_reduce(tensor, _REDUCTIONS[reduction], self._group, async_op=True)
        return _pending(work, tensor)

    def all_gather(self, whole: Tensor, part: Tensor) -> Work:
        return _pending(_all_gather(whole, part, group=self._group, async_op=True), whole, part)

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Work:
        return _pending(_reduce_scatter(part, whole, group=self._group, async_op=True), whole, part)

    def broadcast(self, tensor: Tensor, root: int) -> Work:
        work = dist.broadcast(tensor, group=self._group, group_src=root, async_op=True)
        return _pending(work, tensor)

    def send(self, tensor: Tensor, peer: int) -> Work:
        return _pending(dist.isend(tensor, group=self._group, group_dst=peer), tensor)

    def receive(self, tensor: Tensor, peer: int) -> Work:
        return _pending(dist.irecv(tensor, group=self._group, group_src=peer), tensor)

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Work:
        """NCCL makes one kernel of these, on the group's own communicator and stream."""
        messages = [
            dist.P2POp(operation, tensor, group=self._group, group_peer=peer)
            for operation, tensors in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in tensors.items()
        ]
        buffers = [message.tensor for message in messages]
        first, *others = (_pending(work, *buffers) for work in dist.batch_isend_irecv(messages))
        return Work(first.wait, *(other.wait for other in others), receipt=first.receipt)

    def warm_up(self, neighbours: bool) -> None:
        """Make NCCL take its memory now. In the first step, PyTorch's cache may hold it all."""
        token = torch.zeros(1, device=self.device)
        self.all_reduce(token, "sum").wait()
        # Each pair has a communicator of its own. All ranks go round the ring in one order.
        for first in range(self.size if neighbours else 0):
            pair = first, (first + 1) % self.size
            for source, target in (pair, pair[::-1]):
                if self.rank == source:
                    self.send(token, target).wait()
                elif self.rank == target:
                    self.receive(token, source).wait()


class ExchangeTransport(Transport):
    """For gloo on the CPU, whose gather and scatter copy whole buffers before they send them.

    Here each rank sends every peer just the slice that it needs, straight from where it lies.
    """

    def all_gather(self, whole: Tensor, part: Tensor) -> Work:
        slices = whole.view(self.size, -1)
        transfers = [self.receive(slices[peer], peer) for peer in self._peers()]
        transfers += [self.send(part, peer) for peer in self._peers()]
        if part.data_ptr() != slices[self.rank].data_ptr():
            slices[self.rank].copy_(part)
        return Work(*(transfer.wait for transfer in transfers))

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Work:
        slices = whole.view(self.size, -1)
        received = [torch.empty_like(part) for _ in self._peers()]
        transfers = [self.receive(*pair) for pair in zip(received, self._peers(), strict=True)]
        transfers += [self.send(slices[peer], peer) for peer in self._peers()]

        def add_up() -> None:
            torch.add(slices[self.rank], received[0], out=part)
            for other in received[1:]:
                part.add_(other)

        return Work(*(transfer.wait for transfer in transfers), add_up)

    def _peers(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]
