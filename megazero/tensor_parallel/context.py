"""How activations are spread over a tensor-parallel group, between its matmuls."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from megazero.distributed.group import Group
from megazero.distributed.work import Work
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import ParamSpec


@dataclass(frozen=True)
class TensorParallel:
    """Every rank has all tokens or, with `sequence_parallel`, its slice of them."""

    group: Group
    sequence_parallel: bool
    dtype: torch.dtype
    device: torch.device
    overlap: bool = True
    rounds: int = 0  # Of messages that a collective is cut into: see overlap.py. 0: uncut.
    # The parameters made for the layer that is being built, until it is walked.
    declared: list[ShardedParam] = field(default_factory=list, compare=False)

    @property
    def token_slices(self) -> int:
        return self.group.size if self.sequence_parallel else 1

    def declare(self, spec: ParamSpec, dtype: torch.dtype | None = None) -> ShardedParam:
        """A spec without a name gets the parameter's path in its layer."""
        sharded = ShardedParam.declare(spec, self.group.size, dtype or self.dtype, self.device)
        self.declared.append(sharded)
        return sharded

    def own_tokens(self, x: Tensor) -> Tensor:
        """This rank's rows of something that every rank has whole."""
        return x.chunk(self.group.size)[self.group.rank] if self.sequence_parallel else x

    def start_gather(self, x: Tensor) -> tuple[Tensor, Work]:
        """All tokens, from each rank's own."""
        if self.token_slices == 1:
            return x, Work()
        whole = x.new_empty((len(x) * self.group.size, *x.shape[1:]))
        return whole, self.started(self.group.start_all_gather(whole, x.contiguous()))

    def start_reduce(self, partial: Tensor) -> tuple[Tensor, Work]:
        """This rank's tokens of the sum over ranks. `partial` is used up."""
        if self.group.size == 1:
            return partial, Work()
        if self.token_slices == 1:
            return partial, self.started(self.group.start_all_reduce(partial))
        own = torch.empty_like(self.own_tokens(partial))
        return own, self.started(self.group.start_reduce_scatter(own, partial))

    def gather(self, x: Tensor) -> Tensor:
        if self.token_slices == 1:
            return x
        whole, pending = self.start_gather(x)
        pending.wait()
        return whole

    def reduce(self, partial: Tensor) -> Tensor:
        own, pending = self.start_reduce(partial)
        pending.wait()
        return own

    def started(self, pending: Work) -> Work:
        """Every collective goes through here once it is launched."""
        if not self.overlap:
            pending.wait()
        return pending


class Build(Protocol):
    """What a parallel layer needs of a model's BuildContext."""

    @property
    def parallel(self) -> TensorParallel: ...

    @property
    def init_std(self) -> float: ...
