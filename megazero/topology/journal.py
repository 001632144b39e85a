"""A record of the operations that this rank has started."""

from collections import Counter, deque
from dataclasses import dataclass

_KEPT = 4096


@dataclass(frozen=True)
class Operation:
    group: str
    kind: str
    elements: int
    dtype: str
    peer: int | None = None  # The root or the other end, group-local.


class Journal:
    def __init__(self) -> None:
        self.recent: deque[Operation] = deque(maxlen=_KEPT)
        self.bytes_sent: Counter[str] = Counter()  # By group.

    def record(self, operation: Operation, bytes_sent: int) -> None:
        self.recent.append(operation)
        self.bytes_sent[operation.group] += bytes_sent
