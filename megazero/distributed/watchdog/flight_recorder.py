"""How far this process has got in every group, and what it is blocked in.

The training threads write here and the watchdog's thread reads, with no lock: each step on
either side is a single operation on a built-in container.
"""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from megazero.distributed.comm_stats import Operation
from megazero.distributed.work import Receipt, Work

_KEPT = 2048
_Result = TypeVar("_Result")


@dataclass(eq=False)
class Channel:
    """Operations that `members` must all start, in one order: a group's collectives, or the
    messages from one rank to another."""

    key: str  # The same on all members.
    group: str
    members: Sequence[int]
    entries: deque["Entry"] = field(default_factory=lambda: deque(maxlen=_KEPT))


@dataclass(eq=False, slots=True)
class Entry:
    channel: Channel
    number: int  # In its channel, from 1.
    signature: str  # What the members must agree on.
    digest: int  # Of the channel's signatures so far.
    step: int | None
    ticket: int  # In this process, over all channels.
    receipt: Receipt | None = None
    awaited_after: int = 0  # The last ticket given out before the device was told to wait.


class FlightRecorder:
    def __init__(self, on_error: Callable[[RuntimeError], None]) -> None:
        """`on_error` is called when an operation raises, and may never return."""
        self.step: int | None = None
        self.channels: dict[str, Channel] = {}
        self.tickets = 0
        self.returns = 0
        self.blocking_host: set[Entry] = set()
        self.blocking_device: deque[Entry] = deque()  # Awaited, and not yet seen to finish.
        self._on_error = on_error

    def channel(self, key: str, group: str, members: Sequence[int]) -> Channel:
        if key not in self.channels:
            self.channels[key] = Channel(key, group, members)
        return self.channels[key]

    def open(self, channel: Channel, signature: str) -> Entry:
        last = channel.entries[-1] if channel.entries else None
        number, digest = (last.number, last.digest) if last else (0, 0)
        digest = zlib.crc32(signature.encode(), digest)
        self.tickets += 1
        entry = Entry(channel, number + 1, signature, digest, self.step, self.tickets)
        channel.entries.append(entry)
        return entry

    def block(self, entry: Entry, call: Callable[[], _Result]) -> _Result:
        self.blocking_host.add(entry)
        try:
            return call()
        except RuntimeError as error:
            self._on_error(error)
            raise
        finally:
            self.blocking_host.discard(entry)
            self.returns += 1

    def wait(self, entry: Entry, pending: Work) -> None:
        self.block(entry, pending.wait)
        if entry.receipt is not None:
            entry.awaited_after = self.tickets
            self.blocking_device.append(entry)


class Account:
    """One group's part of the flight recorder."""

    def __init__(self, recorder: FlightRecorder, collectives: Channel, rank: int) -> None:
        """`rank` is global, as are the channel's members."""
        self._recorder, self._collectives, self._rank = recorder, collectives, rank

    def start(self, operation: Operation, launch: Callable[[], Work]) -> Work:
        recorder = self._recorder
        entry = recorder.open(*self._place(operation))
        pending = recorder.block(entry, launch)  # NCCL connects in a group's first launch.
        entry.receipt = pending.receipt
        return Work(lambda: recorder.wait(entry, pending))

    def _place(self, operation: Operation) -> tuple[Channel, str]:
        channel, kind = self._collectives, operation.kind
        payload = f"{operation.elements} {operation.dtype.removeprefix('torch.')}"
        if operation.peer is None:
            how = f" ({operation.reduction})" if operation.reduction else ""
            return channel, f"{kind}{how} of {payload}"
        peer = channel.members[operation.peer]
        if kind == "broadcast":
            return channel, f"broadcast of {payload} from rank {peer}"
        source, target = ends = (self._rank, peer) if kind == "send" else (peer, self._rank)
        messages = self._recorder.channel(f"{channel.key}/{source}/{target}", channel.group, ends)
        return messages, f"send/receive of {payload} from rank {source} to rank {target}"
