"""A record of the operations that this rank has started."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from megazero.distributed.work import Work

ALL_TO_ALL = "all_to_all"  # The one collective whose size may differ between ranks.
_KEPT = 4096


@dataclass(frozen=True)
class Operation:
    group: str
    kind: str
    elements: int  # Of an all-to-all: this rank's input.
    dtype: str
    peer: int | None = None  # The root or the other end, group-local.
    reduction: str | None = None


class CommStats:
    def __init__(self) -> None:
        self.recent: deque[Operation] = deque(maxlen=_KEPT)
        self.bytes_sent: Counter[str] = Counter()  # By group.
        # If set, wraps each operation, given its kind, so as to time the wait for it.
        self.timed: Callable[[str, Work], Work] | None = None
