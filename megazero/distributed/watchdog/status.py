"""What a rank publishes about itself with every heartbeat. All ranks here are global."""

import json
import zlib
from dataclasses import dataclass, field
from typing import Literal

ProcessState = Literal["running", "stopped", "gone"]


@dataclass(frozen=True)
class Wait:
    channel: str
    number: int
    group: str
    signature: str
    step: int | None
    seconds: float
    repeats: int = 0  # How often the channel has lately had this signature.
    members: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    group: str
    first: int  # The number of the first operation.
    signatures: list[str]
    steps: list[int | None]


@dataclass(frozen=True)
class Status:
    host: str = ""
    clock: float = 0.0  # Seconds for which this rank has been watching.
    step: int | None = None
    still: float = 0.0  # Seconds since it last made progress.
    idle: float = 0.0  # The same, or since it was last busy if that is later.
    busy: str | None = None
    computing: float = 0.0  # Seconds for which its GPU has stood in work that waits for no peer.
    unanswered: float = 0.0  # Seconds for which a query to its GPU's driver has hung.
    waits: list[Wait] = field(default_factory=list)
    reached: dict[str, int] = field(default_factory=dict)  # By channel.
    digests: dict[str, tuple[int, int]] = field(default_factory=dict)  # With the number.
    error: str | None = None  # What an operation has raised.
    terminated: str | None = None  # What has asked this rank to stop.
    left: bool = False
    excused: bool = False  # It failed, and its launcher says why.
    # What it has seen of others.
    silence: tuple[int, float] | None = None  # The next rank, and how old its heartbeat is.
    processes: list[tuple[int, ProcessState]] = field(default_factory=list)  # On its machine.
    differs: tuple[str, int] | None = None  # A channel, and the member whose digest differs.
    # Only in answer to a stall check, as are a wait's repeats and members.
    check: int = 0
    stack: str = ""
    histories: dict[str, History] = field(default_factory=dict)

    def encode(self) -> bytes:
        return zlib.compress(json.dumps(self, default=vars).encode(), 1)

    @classmethod
    def decode(cls, data: bytes) -> "Status":
        fields = json.loads(zlib.decompress(data))
        fields["waits"] = [Wait(**wait) for wait in fields["waits"]]
        fields["histories"] = {key: History(**h) for key, h in fields["histories"].items()}
        return cls(**fields)
