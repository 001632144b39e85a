"""The tile sizes of the attention kernels, for each kind of chip."""

import functools
from typing import Literal, NamedTuple

import torch

# "large" has 227 KiB of shared memory a block (H100, B200), "small" at least 99 KiB (A100, and
# consumer cards since), and "amd" 64 KiB.
Chip = Literal["large", "small", "amd"]


class Tile(NamedTuple):
    """Named as a launch takes them. STEP divides ROWS."""

    ROWS: int
    STEP: int
    num_warps: int
    num_stages: int


class Tiles(NamedTuple):
    attend: Tile
    query_gradient: Tile
    key_value_gradients: Tile


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return "large"  # So that the interpreter checks the tiles that matter most.
    if torch.version.hip:
        return "amd"
    return "large" if torch.cuda.get_device_capability(device)[0] in (9, 10) else "small"


def tiles_for(
    chip: Chip, width: int, dtype: torch.dtype, masks: bool, dropout: bool, tma: bool
) -> Tiles:
    """`width` is the head size rounded up to a power of two.

    The large chips' tiles spill no registers on an H100 up to width 128. The `masks` of
    documents, windows and dropout take registers too, as a soft cap does, and short documents
    waste less in short steps.
    With `tma`, two or more programs fit an SM, so one's softmax runs beside another's matmuls.
    """
    if dtype == torch.float32:  # Exact products use no tensor cores.
        tile = Tile(32, 32, 4, 1) if width <= 64 else Tile(16, 16, 4, 1)
        return Tiles(tile, tile, tile)
    match chip, max(width, 64):
        case "large", 64 if tma:
            return Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3))
        case "large", 128 if tma:
            tile = Tile(64, 64, 4, 2)
            return Tiles(tile, tile, Tile(64, 32, 4, 3) if masks else tile)
        case "large", 64 if masks:
            return Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 3))
        case "large", 64:
            return Tiles(Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3))
        case "large", 128 if masks:
            keys = Tile(128, 32, 8, 2 if dropout else 3)
            return Tiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 2), keys)
        case "large", 128:
            return Tiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(128, 32, 8, 3))
        case "large", _:
            return Tiles(Tile(128, 32, 8, 3), Tile(64, 32, 4, 2), Tile(64, 32, 8, 2))
        case "small", 64:
            return Tiles(Tile(128, 64, 4, 3), Tile(128, 32, 4, 3), Tile(64, 32, 4, 3))
        case "small", 128:
            return Tiles(Tile(128, 32, 4, 3), Tile(64, 32, 4, 3), Tile(64, 32, 4, 2))
        case "amd", 64 | 128:
            return Tiles(Tile(128, 64, 4, 1), Tile(64, 32, 4, 1), Tile(64, 32, 4, 1))
        case _:
            return Tiles(Tile(64, 32, 4, 1), Tile(32, 32, 4, 1), Tile(32, 16, 4, 1))
