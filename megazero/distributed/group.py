"""A set of ranks that communicate. Every rank that goes in or comes out is group-local."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megazero.distributed.comm_stats import ALL_TO_ALL, CommStats, Operation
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

    def all_gather(self, shard: Tensor) -> Tensor:
        """Every member's tensor, stacked in rank order."""
        full = shard.new_empty((self.size, *shard.shape))
        self.start_all_gather(full, shard).wait()
        return full

    def all_to_all(
        self,
        source: Tensor,
        output_splits: Sequence[int] | None = None,
        splits: Sequence[int] | None = None,
    ) -> Tensor:
        """The rows that the members sent to this rank, in rank order. See `start_all_to_all`."""
        shape = source.shape if output_splits is None else (sum(output_splits), *source.shape[1:])
        output = source.new_empty(shape)
        self.start_all_to_all(output, source, output_splits, splits).wait()
        return output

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

    def start_all_gather(self, full: Tensor, shard: Tensor) -> Work:
        """Fill `full` with the members' shards. `shard` may be this rank's slice of it."""
        full, shard = self._full_and_shard(full, shard)
        if self.size == 1 and full.data_ptr() != shard.data_ptr():
            full.copy_(shard)
        return self._start("all_gather", full, self._others, lambda v: v.all_gather(full, shard))

    def start_reduce_scatter(self, shard: Tensor, full: Tensor) -> Work:
        """Fill `shard` with the sum of this rank's slice of `full`, which it may be."""
        full, shard = self._full_and_shard(full, shard)
        if self.size == 1 and full.data_ptr() != shard.data_ptr():
            shard.copy_(full)
        return self._start(
            "reduce_scatter", full, self._others, lambda via: via.reduce_scatter(shard, full)
        )

    def start_all_to_all(
        self,
        output: Tensor,
        source: Tensor,
        output_splits: Sequence[int] | None = None,
        splits: Sequence[int] | None = None,
    ) -> Work:
        """Send `splits[r]` rows of `source` to rank r, and receive `output_splits[r]` from it.

        All members give both lists, or else neither, for equal splits. A rank that has no rows to
        send or to receive calls it all the same.
        """
        if (splits is None) != (output_splits is None):
            raise ValueError("all_to_all takes both lists of split sizes, or neither")
        first = 0 if splits is None else 1  # Uneven splits may give another number of rows.
        if output.shape[first:] != source.shape[first:] or output.dtype != source.dtype:
            raise ValueError(
                f"all_to_all cannot fill {output.dtype} of shape {tuple(output.shape)} "
                f"from {source.dtype} of shape {tuple(source.shape)}"
            )
        received, sent = self._in_elements(output, output_splits), self._in_elements(source, splits)
        output, source = self._flat(output), self._flat(source)
        if sent and sent[self.rank] != received[self.rank]:
            raise ValueError(
                f"rank {self.rank} must receive from itself what it sends to itself, "
                f"but its split sizes are {splits} to send and {output_splits} to receive"
            )
        if self.size == 1:
            output.copy_(source)
        share = 1 - sent[self.rank] / max(1, source.numel()) if sent else self._others
        return self._start(
            ALL_TO_ALL, source, share, lambda via: via.all_to_all(output, source, received, sent)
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
        # In an all-to-all, a rank that sends nothing may still receive.
        if transport is None or (size == 0 and kind != ALL_TO_ALL):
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
        work = account.start(place, launch, transport) if account and place else launch(transport)
        return stats.timed(kind, work) if stats.timed else work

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

    def _in_elements(self, tensor: Tensor, splits: Sequence[int] | None) -> list[int]:
        """Split sizes in rows, as elements of the flat tensor. Equal splits are an empty list."""
        shape = tensor.shape
        if splits is None:
            if shape and shape[0] % self.size == 0:
                return []
            raise ValueError(f"the shape {tuple(shape)} has no {self.size} equal splits of rows")
        if len(splits) != self.size or min(splits) < 0 or (sum(splits),) != shape[:1]:
            raise ValueError(
                f"the split sizes {list(splits)} do not divide the rows of the shape "
                f"{tuple(shape)} between {self.size} ranks"
            )
        row = math.prod(shape[1:]) * (2 if tensor.dtype.is_complex else 1)
        return [rows * row for rows in splits]

    def _full_and_shard(self, full: Tensor, shard: Tensor) -> tuple[Tensor, Tensor]:
        if full.numel() != self.size * shard.numel():
            raise ValueError(
                f"{self.size} shards of {shard.numel()} elements do not make {full.numel()}"
            )
        return self._flat(full), self._flat(shard)
