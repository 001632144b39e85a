"""Initial weights that depend on the seed, the name and the place, and on nothing else."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megazero.sharding.boxes import Box, LocalChunk
from megazero.sharding.randomness import digest
from megazero.sharding.spec import Constant, Normal, Uniform

# A tensor is drawn in tiles, each from its own stream, so a rank draws little beyond its share.
_TILE = 256


def initialize(part: LocalChunk, seed: int) -> None:
    match part.spec.init:
        case Constant(value):
            part.view.fill_(value)
        case Normal(std):
            part.view.copy_(_drawn(part, seed, np.random.Generator.standard_normal).mul_(std))
        case Uniform(bound):
            part.view.copy_(_drawn(part, seed, np.random.Generator.random).mul_(2 * bound) - bound)
        case None:
            raise ValueError(f"{part.spec.name} does not say how it is initialised")


def _drawn(part: LocalChunk, seed: int, draw: Callable[..., Any]) -> Tensor:
    spec, values = part.spec, torch.empty(part.box.shape)
    edges = [1, _TILE, _TILE] if spec.own_experts else [_TILE] * len(spec.shape)
    spans = [
        range(s.start // n * n, s.stop, n) for s, n in zip(part.box.slices, edges, strict=True)
    ]
    for corner in itertools.product(*spans):
        shape = [min(n, size - at) for n, size, at in zip(edges, spec.shape, corner, strict=True)]
        tile = Box(corner, tuple(shape))
        stream = np.random.default_rng(digest(seed, spec.name, *corner, bits=128) % 2**128)
        drawn = torch.from_numpy(draw(stream, tile.shape, dtype=np.float32))
        wanted = tile.overlap(part.box)
        assert wanted is not None
        values[wanted.within(part.box).slices] = drawn[wanted.within(tile).slices]
    return values
