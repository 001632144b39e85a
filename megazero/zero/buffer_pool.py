"""Memory for the unsharded buffers that stages 2 and 3 allocate and free all the time."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WORTH_KEEPING = 2**22  # Bytes.
_ALIGNMENT = 64


class BufferPool:
    """A GPU's allocator caches blocks itself. On the CPU, malloc would cut each one up for small
    tensors and take new memory for the next, until the heap was twice what is in use.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._free: list[NDArray[np.uint8]] = []  # Any thread may append to it.

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        """The memory comes back when the last view of it has gone."""
        length = size * dtype.itemsize
        if self.device.type != "cpu" or length < _WORTH_KEEPING:
            return torch.empty(size, dtype=dtype, device=self.device)
        sizes = [len(block) - _ALIGNMENT for block in self._free]
        best = min((room for room in sizes if length <= room < 1.5 * length), default=None)
        block = self._free.pop(sizes.index(best)) if best else np.empty(length + _ALIGNMENT, "u1")
        start = -block.ctypes.data % _ALIGNMENT
        view = block[start : start + length]
        weakref.finalize(view, self._free.append, block)
        return torch.frombuffer(view, dtype=dtype)
