"""A set of ranks that communicate. Every rank that goes in or comes out is group-local."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from megazero.distributed.comm_stats import CommStats, Operation
from megazero.distributed.transport import Reduction, Transport
from megazero.distributed.watchdog.flight_recorder import Account, Place
from megazero.distributed.work import Work

_KEPT = 1024  # Descriptions of operations. A caller's own model may have ever new sizes.


class Group:
    """All members call the same operations in the same order; tensors must be contiguous.

    A `start_` method returns at once, and its tensors belong to the `Work` until it is awaited.
    """

    def __init__(
        self,
        name: str,
        transport: Transport | None,
        comm_stats: CommStats,
        account: Account | None = None,
    ) -> None:
        self.name = name
        self.rank = transport.rank if transport else 0
        self.size = transport.size if transport else 1
        self._transport = transport
        self._comm_stats = comm_stats
        self._account = account
        self._others = (self.size - 1) / self.size
        self._described: dict[object, tuple[Operation, Place | None]] = {}

    @classmethod
    def alone(cls, name: str = "self") -> "Group":
        return cls(name, None, CommStats())

    def __repr__(self) -> str:
        return f"Group({self.name!r}, rank={self.rank}, size={self.size})"

    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> None:
        """In place."""
        self.start_all_reduce(tensor, reduction).wait()

    def broadcast(self, tensor: Tensor, root: int = 0) -> None:
        """In place."""
        flat = self._flat(tensor, peer=root)
        share = 1 if root == self.rank else 0
        self._start("broadcast", flat, share, lambda via: via.broadcast(flat, root), root).wait()

    def all_gather(self, part: Tensor) -> Tensor:
        """Every member's tensor, stacked in rank order."""
        whole = part.new_empty((self.size, *part.shape))
        self.start_all_gather(whole, part).wait()
        return whole

    def barrier(self) -> None:
        token = torch.zeros(1, device=self.device)
        self.all_reduce(token)
        token.item()  # On a GPU only a read makes the host wait.

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every member's value. Values travel as JSON, never as pickles."""
        encoded = torch.frombuffer(bytearray(json.dumps(value), "ascii"), dtype=torch.uint8)
        longest = torch.tensor([len(encoded)], device=self.device)
        self.all_reduce(longest, "max")
        padded = torch.full((int(longest),), ord(" "), dtype=torch.uint8)
        padded[: len(encoded)] = encoded
        rows = self.all_gather(padded.to(self.device)).cpu()
        return [json.loads(row.numpy().tobytes()) for row in rows]

    def broadcast_object(self, value: Any, root: int = 0) -> Any:
        encoded = bytearray(json.dumps(value) if self.rank == root else "", "ascii")
        length = torch.tensor([len(encoded)], device=self.device)
        self.broadcast(length, root)
        data = torch.frombuffer(encoded.ljust(int(length)), dtype=torch.uint8).to(self.device)
        self.broadcast(data, root)
        return json.loads(data.cpu().numpy().tobytes())

    def start_all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> Work:
        flat = self._flat(tensor)
        share = 2 * self._others
        return self._start(
            "all_reduce", flat, share, lambda via: via.all_reduce(flat, reduction), None, reduction
        )

    def start_all_gather(self, whole: Tensor, part: Tensor) -> Work:
        """Fill `whole` with the members' parts. `part` may be this rank's slice of it."""
        whole, part = self._whole_and_part(whole, part)
        if self.size == 1 and whole.data_ptr() != part.data_ptr():
            whole.copy_(part)
        return self._start("all_gather", whole, self._others, lambda v: v.all_gather(whole, part))

    def start_reduce_scatter(self, part: Tensor, whole: Tensor) -> Work:
        """Fill `part` with the sum of this rank's slice of `whole`, which it may be."""
        whole, part = self._whole_and_part(whole, part)
        if self.size == 1 and whole.data_ptr() != part.data_ptr():
            part.copy_(whole)
        return self._start(
            "reduce_scatter", whole, self._others, lambda via: via.reduce_scatter(part, whole)
        )

    def start_send(self, tensor: Tensor, peer: int) -> Work:
        """Messages between two ranks are matched in order, as NCCL has no tags."""
        flat = self._flat(tensor, peer=peer)
        return self._start("send", flat, 1, lambda via: via.send(flat, peer), peer)

    def start_receive(self, tensor: Tensor, peer: int) -> Work:
        flat = self._flat(tensor, peer=peer)
        return self._start("receive", flat, 0, lambda via: via.receive(flat, peer), peer)

    def start_exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Work:
        """Several messages as one collective, by peer. All have the same size.

        The tensors that are sent may be read meanwhile.
        """
        outgoing = {peer: self._flat(sends[peer], peer) for peer in sends}
        incoming = {peer: self._flat(receives[peer], peer) for peer in receives}
        first, *_ = outgoing.values()
        return self._start(
            "exchange", first, len(outgoing), lambda via: via.exchange(outgoing, incoming)
        )

    @property
    def device(self) -> torch.device:
        return self._transport.device if self._transport else torch.device("cpu")

    def _start(
        self,
        kind: str,
        tensor: Tensor,
        share_sent: float,
        launch: Callable[[Transport], Work],
        peer: int | None = None,
        reduction: Reduction | None = None,
    ) -> Work:
        """It runs for every operation of every layer, so it makes few calls."""
        transport, account, stats = self._transport, self._account, self._comm_stats
        size = tensor.nbytes
        if transport is None or size == 0:
            return Work()
        key = kind, size, tensor.dtype, peer, reduction
        if key not in self._described:
            if len(self._described) == _KEPT:
                self._described.clear()
            new = Operation(self.name, kind, tensor.numel(), str(tensor.dtype), peer, reduction)
            self._described[key] = new, account.place(new) if account else None
        operation, place = self._described[key]
        stats.recent.append(operation)
        stats.bytes_sent[self.name] += round(share_sent * size)
        if account and place:
            pending = account.start(place, launch, transport)
        else:
            pending = launch(transport)
        return stats.timed(kind, pending) if stats.timed else pending

    def _flat(self, tensor: Tensor, peer: int = 0) -> Tensor:
        if not 0 <= peer < self.size:
            raise ValueError(
                f"rank {peer} is not in the {self.name} group: "
                f"ranks are group-local, from 0 to {self.size - 1}"
            )
        # gloo would change the wrong elements of such a view, in silence.
        if not tensor.is_contiguous():
            raise ValueError(
                f"a tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} is not "
                "contiguous; communicate a contiguous copy"
            )
        flat = tensor.detach() if tensor.requires_grad else tensor
        if flat.dtype.is_complex:  # The backends know only real numbers.
            flat = torch.view_as_real(flat)
        return flat.view(-1)

    def _whole_and_part(self, whole: Tensor, part: Tensor) -> tuple[Tensor, Tensor]:
        if whole.numel() != self.size * part.numel():
            raise ValueError(
                f"{self.size} parts of {part.numel()} elements do not make {whole.numel()}"
            )
        return self._flat(whole), self._flat(part)
