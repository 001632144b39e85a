"""How far this process has got in every group, and what it is blocked in.

The training threads write here and the watchdog's thread reads, with no lock: each step on
either side is a single operation on a built-in container.
"""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from megazero.distributed.comm_stats import ALL_TO_ALL, Operation
from megazero.distributed.watchdog.gpu_probe import GpuProbe
from megazero.distributed.work import Receipt, Work

WARM_UP = "warm-up"  # Starts the keys and signatures of a group's operations while it connects.
_KEPT = 2048
_Result = TypeVar("_Result")


@dataclass(eq=False)
class Channel:
    """Operations that `members` must all start, in one order: a group's collectives, or the
    messages from one rank to another."""

    key: str  # The same on all members.
    group: str
    members: Sequence[int]
    on_gpu: bool = False
    entries: deque["Entry"] = field(default_factory=lambda: deque(maxlen=_KEPT))


Place = tuple[Channel, str]  # With an operation's signature.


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
        self.probe: GpuProbe | None = None
        self._on_error = on_error

    def channel(
        self, key: str, group: str, members: Sequence[int], on_gpu: bool = False
    ) -> Channel:
        if key not in self.channels:
            self.channels[key] = Channel(key, group, members, on_gpu)
        return self.channels[key]

    def open(self, channel: Channel, signature: str) -> Entry:
        last = channel.entries[-1] if channel.entries else None
        number, digest = (last.number, last.digest) if last else (0, 0)
        digest = zlib.crc32(signature.encode(), digest)
        self.tickets += 1
        entry = Entry(channel, number + 1, signature, digest, self.step, self.tickets)
        channel.entries.append(entry)
        return entry

    def block(self, entry: Entry, call: Callable[..., _Result], *args: object) -> _Result:
        self.blocking_host.add(entry)
        try:
            return call(*args)
        except RuntimeError as error:
            self._on_error(error)
            raise
        finally:
            self.blocking_host.discard(entry)
            self.returns += 1

    def wait(self, entry: Entry, work: Work) -> None:
        self.block(entry, work.wait)
        if entry.receipt is not None:
            entry.awaited_after = self.tickets
            self.blocking_device.append(entry)

    def begin_step(self, step: int | None) -> None:
        self.step = step
        # Shows that a GPU gets on, however many steps its host has queued.
        if self.probe and not torch.cuda.is_current_stream_capturing():
            self.tickets += 1
            self.probe.mark(self.tickets)


class Account:
    """One group's part of the flight recorder."""

    def __init__(self, recorder: FlightRecorder, collectives: Channel, rank: int) -> None:
        """`rank` is global, as are the channel's members."""
        self._recorder, self._collectives, self._rank = recorder, collectives, rank

    def start(self, place: Place, launch: Callable[[Any], Work], transport: object) -> Work:
        recorder, (channel, signature) = self._recorder, place
        entry = recorder.open(channel, signature)
        # What a CUDA graph captures does not run now, and c10d does not follow its replays.
        captured = channel.on_gpu and torch.cuda.is_current_stream_capturing()
        if recorder.probe and channel.on_gpu and not captured:
            recorder.probe.mark(entry.ticket)
        work = recorder.block(entry, launch, transport)  # NCCL connects in a first launch.
        entry.receipt = None if captured else work.receipt
        return Work(partial(recorder.wait, entry, work))

    def place(self, operation: Operation) -> Place:
        channel, kind = self._collectives, operation.kind
        dtype = operation.dtype.removeprefix("torch.")
        payload = dtype if kind == ALL_TO_ALL else f"{operation.elements} {dtype}"
        if operation.peer is None:
            how = f" ({operation.reduction})" if operation.reduction else ""
            signature = f"{kind}{how} of {payload}"
        elif kind == "broadcast":
            signature = f"broadcast of {payload} from rank {channel.members[operation.peer]}"
        else:
            peer = channel.members[operation.peer]
            source, target = ends = (self._rank, peer) if kind == "send" else (peer, self._rank)
            key = f"{channel.key}/{source}/{target}"
            channel = self._recorder.channel(key, channel.group, ends, channel.on_gpu)
            signature = f"send/receive of {payload} from rank {source} to rank {target}"
        if channel.key.startswith(WARM_UP):
            signature = f"the {WARM_UP} {signature}"
        return channel, signature
