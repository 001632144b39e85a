"""The logical matrices that a parameter holds, as Muon takes them."""

import math
from itertools import accumulate
from typing import Literal, NamedTuple

from megazero.sharding.boxes import Box
from megazero.sharding.spec import ParamSpec


class Matrix(NamedTuple):
    box: Box  # Of the logical tensor.
    shape: tuple[int, int]


def stacked_matrices(spec: ParamSpec) -> list[Matrix]:
    """A stack's, one by one. A convolution's filters are the rows of one matrix."""
    whole, (first, *rest) = Box.whole(spec.shape), spec.shape
    if len(rest) == 2:
        return [Matrix(whole.along(0, n, 1), (rest[0], rest[1])) for n in range(first)]
    return [Matrix(whole, (first, math.prod(rest)))]


def fused_matrices(spec: ParamSpec, qkv: Literal["whole", "apart", "heads"]) -> list[Matrix]:
    """Also each of those that are fused: gate and up, and q, k and v as `qkv` says."""
    how = qkv if spec.name.endswith(".qkv.weight") else "apart"
    heights = [
        height
        for segment in (spec.segments if how != "whole" else ())
        for height in (
            [segment.multiple_of] * (segment.length // segment.multiple_of)
            if how == "heads"
            else [segment.length]
        )
    ]
    if not heights:
        return stacked_matrices(spec)
    rows = len(spec.shape) - 2
    return [
        Matrix(matrix.box.along(rows, start, height), (height, matrix.shape[1]))
        for matrix in stacked_matrices(spec)
        for start, height in zip(accumulate(heights, initial=0), heights, strict=False)
    ]
