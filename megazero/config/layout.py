"""The layout: settings that change how fast a run goes and never what it computes."""

from dataclasses import dataclass
from typing import Literal

ScheduleName = Literal["1f1b", "gpipe", "interleaved", "zero-bubble"]


@dataclass(frozen=True)
class ZeroConfig:
    stage: int = 0
    shard_size: int | None = None  # None: all data-parallel ranks.
    offload_optimizer: bool = False
    offload_param: bool = False
    overlap: bool = True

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
    order: str = "tp-dp-pp"  # The leftmost axis varies fastest.
    micro_batch_size: int = 1
    sequence_parallel: bool = False
    schedule: ScheduleName = "1f1b"
    chunks: int = 1  # Model chunks a pipeline rank; above 1 only when interleaved.
    vocab_multiple: int = 128  # Each rank pads its vocabulary rows to a multiple of this.
    zero: ZeroConfig = ZeroConfig()
    recompute: RecomputeConfig = RecomputeConfig()

    @property
    def world_size(self) -> int:
        return self.tensor * self.pipeline * self.data
