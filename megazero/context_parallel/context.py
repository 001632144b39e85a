"""A rank's place among those that share its samples, and what both kinds of attention use."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from megazero.config.layout import ContextKind
from megazero.distributed.group import Group
from megazero.distributed.work import Work

Value = TypeVar("Value")


@dataclass(frozen=True)
class ContextParallel:
    group: Group = field(default_factory=Group.alone)
    kind: ContextKind = "all_gather"
    overlap: bool = True

    def arriving(self, work: Work, finish: Callable[[], Value]) -> "Arriving[Value]":
        """Every collective goes through here once it is launched."""
        if not self.overlap:
            work.wait()
        return Arriving(work, finish)


@dataclass
class Arriving(Generic[Value]):
    work: Work
    finish: Callable[[], Value] | None  # Makes the value of what was received.

    def take(self) -> Value:
        """Once. It lets go of the buffers."""
        finish, self.finish = self.finish, None
        assert finish is not None
        self.work.wait()
        return finish()


def one_ahead(start: Callable[[int], Arriving[Value]], count: int) -> Iterator[Value]:
    """The values of `start(0)` and so on. Each travels while the one before it is in use."""
    following = start(0)
    for number in range(1, count):
        current, following = following, start(number)
        yield current.take()
    yield following.take()


class Departures:
    """Results on their way. Each travels while the next is computed."""

    def __init__(self) -> None:
        self._arrived: list[Tensor] = []
        self._travelling: list[Arriving[Tensor]] = []

    def add(self, arriving: Arriving[Tensor]) -> None:
        self._arrived += [earlier.take() for earlier in self._travelling]
        self._travelling = [arriving]

    def take(self) -> list[Tensor]:
        return self._arrived + [last.take() for last in self._travelling]


def in_sample_order(by_rank: Tensor) -> Tensor:
    """[ranks, own tokens, ...] -> [the sample's tokens, ...]."""
    early, late = zip(*(own.chunk(2) for own in by_rank), strict=True)
    return torch.cat([*early, *reversed(late)])


def by_rank(ordered: Tensor, size: int) -> Tensor:
    """The inverse."""
    chunks = ordered.chunk(2 * size)
    pairs = ((chunks[rank], chunks[-1 - rank]) for rank in range(size))
    return torch.cat([chunk for pair in pairs for chunk in pair]).unflatten(0, (size, -1))


def tokens_first(tensors: Sequence[Tensor]) -> Tensor:
    """[batch, seq, heads, size] each -> [seq, batch, all their heads, size], for a message."""
    return torch.cat([x.transpose(0, 1) for x in tensors], dim=2).contiguous()


def leaf(x: Tensor, differentiate: bool) -> Tensor:
    return x.detach().requires_grad_(differentiate)
