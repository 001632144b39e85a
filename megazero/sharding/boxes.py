"""From a range of a flat buffer to the boxes of the logical tensor that it holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from megazero.sharding.spec import ParamSpec


@dataclass(frozen=True)
class Box:
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.start, self.shape, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        pairs = list(zip(self.slices, other.slices, strict=True))
        start = tuple(max(ours.start, theirs.start) for ours, theirs in pairs)
        stop = tuple(min(ours.stop, theirs.stop) for ours, theirs in pairs)
        shape = tuple(end - at for at, end in zip(start, stop, strict=True))
        return Box(start, shape) if all(size > 0 for size in shape) else None

    def within(self, outer: "Box") -> "Box":
        """This box, counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.shape)

    def along(self, dim: int, start: int, length: int) -> "Box":
        """This box, with another extent along `dim`."""
        return Box(
            (*self.start[:dim], start, *self.start[dim + 1 :]),
            (*self.shape[:dim], length, *self.shape[dim + 1 :]),
        )


@dataclass(frozen=True)
class LocalChunk:
    """A box of a logical tensor, and the memory in which this rank keeps it."""

    spec: ParamSpec
    box: Box
    view: Tensor
    first_copy: bool  # Of the tensor-parallel ranks that hold it, this is the first.


def cut_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """The boxes, in order, that make up elements start to stop: at most three for a matrix."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])

    def inside(index: int, begin: int, end: int) -> Iterator[Box]:
        for box in cut_range(shape[1:], begin - index * row, end - index * row):
            yield Box((index, *box.start), (1, *box.shape))

    first, last = -(-start // row), stop // row  # The whole rows.
    yield from inside(start // row, start, min(stop, first * row))
    if first < last:
        yield Box.whole(shape).along(0, first, last - first)
    if first <= last:
        yield from inside(last, last * row, stop)


def chunks_of(
    spec: ParamSpec, rank: int, ranks: int, flat: Tensor, start: int
) -> Iterator[LocalChunk]:
    """What `flat` holds, where it is elements `start` onwards of a tensor-parallel rank's share.

    Padding belongs to no chunk, and no chunk crosses from one fused segment into the next.
    """
    offset = 0
    for local in cut_range(spec.local_shape(ranks), start, start + flat.numel()):
        view = flat[offset : offset + local.numel].view(local.shape)
        offset += local.numel
        if spec.own_experts:
            local = local.along(0, local.start[0] + spec.own_experts.start, local.shape[0])
        if (dim := spec.split_dim) is None:
            (unsplit,) = spec.flat_tp_slices(rank, ranks)
            yield LocalChunk(spec, local, view, unsplit.is_first_copy(rank))
            continue
        for tp_slice in spec.tp_slices(rank, ranks):
            if held := local.overlap(local.along(dim, tp_slice.local_start, tp_slice.length)):
                logical_start = held.start[dim] - tp_slice.local_start + tp_slice.start
                box = held.along(dim, logical_start, held.shape[dim])
                values = view[held.within(local).slices]
                yield LocalChunk(spec, box, values, tp_slice.is_first_copy(rank))
