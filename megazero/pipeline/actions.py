"""The words in which a pipeline's work is written down."""

from dataclasses import dataclass
from enum import Enum


class Pass(Enum):
    FORWARD = "F"
    BACKWARD = "B"
    WEIGHTS = "W"  # The weight gradients that a split backward left for later.


@dataclass(frozen=True)
class Compute:
    """One pass of one micro-batch through one stage. Stage s lives on rank s % ranks."""

    kind: Pass
    stage: int
    micro: int

    def __str__(self) -> str:
        return f"{self.kind.value}{self.micro}@{self.stage}"

    def consumer(self, stages: int) -> "Compute | None":
        """The action on the neighbouring stage that takes this one's result."""
        stage = self.stage + (1 if self.kind is Pass.FORWARD else -1)
        if self.kind is Pass.WEIGHTS or not 0 <= stage < stages:
            return None
        return Compute(self.kind, stage, self.micro)


@dataclass(frozen=True)
class Send:
    peer: int
    feeds: Compute


@dataclass(frozen=True)
class Receive:
    peer: int
    feeds: Compute


Action = Compute | Send | Receive
# Each rank's compute, in order.
Schedule = list[list[Compute]]
# The same, with the transfers between.
Programs = list[list[Action]]
