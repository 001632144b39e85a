"""What every stage knows about a micro-batch."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor  # int64 [batch, seq]
    labels: Tensor  # int64 [batch, seq]
    loss_mask: Tensor  # fp32 [batch, seq]: 1 where the label counts
    positions: Tensor  # int64 [batch, seq]
    seeds: Tensor  # int32 [batch]: a hash of the run's seed and the sample's number in the run
    document_starts: Tensor | None = None  # int32 [batch, seq]: the first key that a query sees

    def to(self, device: torch.device) -> "MicroBatch":
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        return MicroBatch(
            **{k: v.to(device, non_blocking=True) for k, v in tensors.items() if v is not None}
        )
