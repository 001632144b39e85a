"""A checksum by which ranks compare tensors that they must hold alike."""

import torch
from torch import Tensor

from megazero.sharding.randomness import mix

_CHUNK = 2**22  # Elements hashed at a time.
_WORDS = {1: torch.uint8, 2: torch.int16}  # By element size. Wider ones are read as int32.


def checksum(tensor: Tensor) -> Tensor:
    """An int64 scalar on the tensor's device. It depends on the bits alone, on any device.

    Each word is hashed with its place, so that opposite errors do not cancel.
    """
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    word = _WORDS.get(tensor.itemsize, torch.int32)
    for number, chunk in enumerate(tensor.detach().reshape(-1).split(_CHUNK)):
        # Only a dense copy can be viewed as another type, whatever the strides were.
        words = chunk.clone(memory_format=torch.contiguous_format).view(word)
        places = torch.arange(len(words), dtype=torch.int32, device=tensor.device)
        total += mix(mix(places + number * _CHUNK % 2**31) + words).sum()
    return total
