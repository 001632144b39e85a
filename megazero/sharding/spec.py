"""The one declaration of a parameter, from which everything else about it is derived."""

import math
from dataclasses import dataclass

from megazero.config.axes import EXPERT_DATA, zero_axes

DEFAULT_GROUP, MUON_GROUP = "default", "muon"


@dataclass(frozen=True)
class Normal:
    std: float


@dataclass(frozen=True)
class Uniform:
    bound: float  # From -bound to bound.


@dataclass(frozen=True)
class Constant:
    value: float


@dataclass(frozen=True)
class Segment:
    """One of the matrices fused along the split dimension: q, k or v; gate or up."""

    name: str
    length: int
    # It is split only at multiples of this: a head's size. With fewer such pieces than ranks,
    # neighbouring ranks hold the same one, as in grouped-query attention.
    multiple_of: int = 1


@dataclass(frozen=True)
class TPSlice:
    """A range of the split dimension that a tensor-parallel rank holds."""

    start: int  # In the logical tensor.
    local_start: int
    length: int
    copies: int  # How many neighbouring tensor-parallel ranks hold it.

    def is_first_copy(self, rank: int) -> bool:
        return rank % self.copies == 0


@dataclass(frozen=True)
class ParamSpec:
    name: str  # The same in every layout.
    shape: tuple[int, ...]  # Logical: unsharded and unpadded.
    init: Normal | Uniform | Constant | None = None
    split_dim: int | None = None  # None: every tensor-parallel rank holds all of it.
    segments: tuple[Segment, ...] = ()
    pad_to: int = 1  # Each rank's share of the split dimension is padded to a multiple of this.
    # Whether tensor-parallel copies each see part of the gradient, which must then be all-reduced.
    # Megatron marks such a parameter `sequence_parallel`, and DTensor its gradient Partial.
    partial_gradient: bool = False
    tied: bool = False  # Held by the first pipeline stage and the last.
    embedding: bool = False  # An embedding or the output layer.
    optimizer_group: str = DEFAULT_GROUP  # Chooses its update rule.
    # For a stack of matrices, [experts, outputs, inputs]: the experts that this rank holds.
    own_experts: range | None = None

    @property
    def gradient_axes(self) -> tuple[str, ...]:
        """Its gradient is summed, and ZeRO shards it, over these axes."""
        if self.own_experts is None:
            return zero_axes()
        # Experts are too large to copy. If they are whole, tensor-parallel ranks share ZeRO shards.
        return (EXPERT_DATA,) if self.split_dim else ("tensor", EXPERT_DATA)

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1

    def tp_slices(self, rank: int, ranks: int) -> list[TPSlice]:
        """What tensor-parallel rank `rank` holds, along the split dimension."""
        assert self.split_dim is not None
        slices, start, local_start = [], 0, 0
        for segment in self.segments or (Segment(self.name, self.shape[self.split_dim]),):
            pieces = segment.length // segment.multiple_of
            first = pieces * rank // ranks
            count = max(1, pieces * (rank + 1) // ranks - first)
            length = count * segment.multiple_of
            copies = max(1, ranks // pieces)
            slices.append(TPSlice(start + first * segment.multiple_of, local_start, length, copies))
            start += segment.length
            local_start += length
        return slices

    def local_shape(self, ranks: int) -> tuple[int, ...]:
        """The same on every rank, so that tensor-parallel peers have equal flat buffers."""
        shape = self.shape if self.own_experts is None else (len(self.own_experts), *self.shape[1:])
        if self.split_dim is None:
            return shape
        longest = sum(tp_slice.length for tp_slice in self.tp_slices(ranks - 1, ranks))
        padded = -(-longest // self.pad_to) * self.pad_to
        return (*shape[: self.split_dim], padded, *shape[self.split_dim + 1 :])

    def flat_tp_slices(self, rank: int, ranks: int) -> list[TPSlice]:
        """The slices, counted in elements of the flattened parameter."""
        if self.split_dim == 0:
            row = math.prod(self.shape[1:])
            return [
                TPSlice(
                    tp_slice.start * row,
                    tp_slice.local_start * row,
                    tp_slice.length * row,
                    tp_slice.copies,
                )
                for tp_slice in self.tp_slices(rank, ranks)
            ]
        copies = ranks if self.split_dim is None and self.own_experts is None else 1
        return [TPSlice(0, 0, math.prod(self.local_shape(ranks)), copies)]
