"""The layout: settings that change how fast a run goes and never what it computes."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from megazero.config import limits
from megazero.config.axes import DEFAULT_ORDER, listed_axes, zero_axes
from megazero.config.setting import option
from megazero.config.values import SWITCH

ScheduleName = Literal["1f1b", "gpipe", "interleaved", "zero-bubble"]
ContextKind = Literal["all_gather", "a2a"]

_USUAL_ROUNDS = 3
_MOST_LOCAL_RANKS = 8
_MOST_HEAD_GROUPS = 4


@dataclass(frozen=True)
class ZeroConfig:
    stage: int = 0
    shard_size: int | None = None  # Ranks per shard group (HSDP). None: all of `zero_size`.
    offload_optimizer: bool = False
    offload_param: bool = False
    overlap: bool = True

    def shards_among(self, ranks: int) -> int:
        """The shard size is for the dense parameters, and need not divide an expert's ranks."""
        return math.gcd(self.shard_size or ranks, ranks) if self.stage else 1

    def keeps_whole_weights(self, shards: int) -> bool:
        return not self.offload_param and (self.stage < 3 or shards == 1)

    def keeps_whole_gradients(self, shards: int) -> bool:
        return self.stage < 2 or shards == 1

    @property
    def least_stage(self) -> int:
        """The lowest that the other settings allow."""
        return 3 if self.offload_param else int(bool(self.offload_optimizer or self.shard_size))


@dataclass(frozen=True)
class RecomputeConfig:
    granularity: Literal["none", "selective", "full"] = "none"
    # uniform: keep one input for every `num_layers` blocks.
    # block: recompute only the first `num_layers` blocks of each stage.
    method: Literal["uniform", "block"] = "uniform"
    num_layers: int = 1


@dataclass(frozen=True)
class LayoutConfig:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    order: str = DEFAULT_ORDER  # The leftmost axis varies fastest.
    micro_batch_size: int = 1
    sequence_parallel: bool = option(
        "sequence_parallel", SWITCH, "Split the norms' activations over the tensor-parallel ranks."
    )
    tp_comm_overlap: bool = option(
        "tp_comm_overlap",
        SWITCH,
        "Always cut the matmuls into pieces that hide tensor-parallel collectives. Default: where"
        " that is timed as faster.",
    )
    schedule: ScheduleName = "1f1b"
    chunks: int = 1  # Model chunks per pipeline rank; above 1 only when interleaved.
    extra_layers: int = 0  # The embedding and the loss, where they may fill a stage alone.
    vocab_multiple: int = option(
        "make_vocab_size_divisible_by",
        limits.VOCABULARY_MULTIPLE,
        "Pad each rank's vocabulary rows to a multiple of this. Padding stays out of the softmax.",
        128,
    )
    zero: ZeroConfig = ZeroConfig()
    recompute: RecomputeConfig = RecomputeConfig()
    context: int = 1
    context_kind: ContextKind = "all_gather"
    expert: int = 1  # Ranks that divide a layer's experts, out of `zero_size`.
    split_experts: bool = True  # Over the tensor-parallel ranks. Otherwise each expert is whole.

    @property
    def sizes(self) -> dict[str, int]:
        """By axis."""
        return {axis.name: getattr(self, axis.name) for axis in listed_axes()}

    @property
    def world_size(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def zero_size(self) -> int:
        """How many ranks hold the same parameters: the most that can share a ZeRO shard group."""
        return math.prod(getattr(self, axis) for axis in zero_axes())

    @property
    def expert_zero_size(self) -> int:
        """The same for an expert's parameters."""
        return self.zero_size // self.expert * (1 if self.split_experts else self.tensor)

    def own_length(self, seq_length: int) -> int:
        """A rank's tokens of a sample. Context parallelism pads that to two equal chunks a rank."""
        if self.context == 1:
            return seq_length
        slices = self.tensor if self.sequence_parallel else 1
        unit = 2 * slices // math.gcd(slices, 2 * self.micro_batch_size)
        return -(-seq_length // (self.context * unit)) * unit

    @property
    def overlap_rounds(self) -> list[int]:
        """In how many rounds a tensor-parallel collective may run beside its matmul.

        The default is first. 0 leaves both uncut.
        """
        if self.tensor == 1:
            return [0]
        most = self.tensor - 1 if self.sequence_parallel else _USUAL_ROUNDS
        cut = list(dict.fromkeys([min(_USUAL_ROUNDS, most), 1, most]))
        if self.tp_comm_overlap:
            return cut
        return [*cut, 0] if self.sequence_parallel else [0, *cut]


def head_groups(kv_heads: int) -> int:
    """In how many groups context parallelism attends. More hide more, but fill a GPU less."""
    return max(count for count in range(1, _MOST_HEAD_GROUPS + 1) if kv_heads % count == 0)


def dispatch_waves(own_experts: int) -> list[slice]:
    """A rank's experts in halves. One half's tokens travel while the other half computes."""
    half = -(-own_experts // 2)
    return [slice(first, min(first + half, own_experts)) for first in range(0, own_experts, half)]


def local_layout(layout: LayoutConfig) -> LayoutConfig:
    """With every axis that was in use still in use, on at most eight ranks if that allows it."""
    sizes: dict[str, Any] = layout.sizes
    while math.prod(sizes.values()) > _MOST_LOCAL_RANKS and max(sizes.values()) > 2:
        largest = max(sizes, key=sizes.__getitem__)
        sizes[largest] = max(2, min(sizes[largest] // 2, _MOST_LOCAL_RANKS))
    small = replace(layout, **sizes)
    zero, ranks = layout.zero, small.zero_size
    if zero.shard_size and ranks < layout.zero_size:
        hybrid = zero.shard_size < layout.zero_size and ranks % 2 == 0
        zero = replace(zero, shard_size=ranks // 2 if hybrid else ranks)
    expert = min(layout.expert, ranks)
    if ranks % expert:
        expert = ranks
    elif expert == ranks > 2 and layout.expert < layout.zero_size and ranks % 2 == 0:
        expert = ranks // 2  # Experts still have copies.
    return replace(small, zero=zero, expert=expert)
