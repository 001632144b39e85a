"""Where parameters lie in a flat buffer, and which slice of it a rank owns."""

import math
from collections.abc import Sequence

from torch import Tensor

# In elements: matmuls and vector loads want addresses aligned to 128 bytes.
_ALIGNMENT = 64
# cuBLAS is told of alignments up to 256 bytes, and may choose its kernel by them.
_EXACT_ALIGNMENT = 128


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class FlatLayout:
    def __init__(
        self, shapes: Sequence[tuple[int, ...]], rank: int, ranks: int, bit_exact: bool = False
    ) -> None:
        alignment = _EXACT_ALIGNMENT if bit_exact else _ALIGNMENT
        self.shapes = list(shapes)
        self.offsets = []
        end = 0
        for shape in shapes:
            self.offsets.append(end)
            end += _round_up(math.prod(shape), alignment)
        self.size = _round_up(end, alignment * ranks)
        self.shard_size = self.size // ranks
        self.shard_start = rank * self.shard_size
        # What the shard has of each parameter; often nothing.
        self.ranges = tuple(self.in_shard(i, 0, math.prod(s)) for i, s in enumerate(shapes))
        self.padded_ranges = tuple((a, _round_up(b, _ALIGNMENT)) for a, b in self.ranges)

    def in_shard(self, index: int, start: int, stop: int) -> tuple[int, int]:
        """Where in the shard elements start to stop of a parameter lie, so far as they do."""
        shift = self.offsets[index] - self.shard_start
        return (
            min(max(start + shift, 0), self.shard_size),
            min(max(stop + shift, 0), self.shard_size),
        )

    def first_element(self, index: int) -> int:
        """Which element of a parameter its range starts with."""
        return max(0, self.shard_start - self.offsets[index])

    def shard_of(self, unsharded: Tensor) -> Tensor:
        return unsharded[self.shard_start : self.shard_start + self.shard_size]

    def views(self, unsharded: Tensor) -> list[Tensor]:
        return [
            unsharded[offset : offset + math.prod(shape)].view(shape)
            for offset, shape in zip(self.offsets, self.shapes, strict=True)
        ]
