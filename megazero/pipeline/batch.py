"""What every stage knows about a micro-batch."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from megazero.kernels.documents import move_starts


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
        starts = tensors.pop("document_starts")
        return MicroBatch(
            **{name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()},
            document_starts=None if starts is None else move_starts(starts, device),
        )
