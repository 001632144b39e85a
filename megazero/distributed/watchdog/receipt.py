"""How the watchdog learns that NCCL has finished an operation."""

import os
from typing import Any

import torch
from torch import Tensor

from megazero.distributed.work import Receipt

_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


def receipt(work: Any, tensor: Tensor) -> Receipt | None:
    """None where `work.wait` blocks the host, which says as much.

    c10d's own thread completes this future once `work.is_completed()`. Keeping the work to ask
    it ourselves would keep its output in memory, and the question is a CUDA call, which can
    hang in a stall.
    """
    if not tensor.is_cuda or any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT):
        return None
    if torch.cuda.is_current_stream_capturing():  # c10d does not follow a graph's operations.
        return None
    try:
        return work.get_future_result()
    except RuntimeError:  # Only NCCL has it.
        return None
