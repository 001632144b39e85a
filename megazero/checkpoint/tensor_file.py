"""Safetensors files, written and read a piece at a time.

The library wants all of a file's tensors in host memory at once, and reads through a mapping,
which a network file system serves slowly and a truncated file turns into SIGBUS.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from megazero.errors import UsageError
from megazero.sharding.boxes import Box

PIECE_BYTES = 2**23  # The most that passes through host memory at a time.
_GAP_BYTES = 4096  # Unwanted bytes between two rows are read along, unless they fill a page.

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
# A checkpoint stores these as bytes, as older readers of safetensors lack them.
_NEWER_CODES = {
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
}

Declarations = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]


def encode(
    declared: Declarations, values: Iterable[Tensor], *, portable: bool = False
) -> Iterator[memoryview]:
    """A file's bytes. `values` are the `declared` tensors in order, each whole or in pieces.

    A `portable` file is for other programs, which have no manifest to tell them a tensor's type.
    """
    codes = _CODES | _NEWER_CODES if portable else _CODES
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, (dtype, shape) in declared.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        if dtype not in codes:
            if portable:
                raise UsageError(f"{key} is {dtype}, which a safetensors file cannot hold")
            dtype, shape = torch.uint8, (*shape, dtype.itemsize)
        header[key] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(len(text).to_bytes(8, "little") + text)
    for tensor in values:
        if tensor.numel():
            # A one-element tensor counts as contiguous whatever its stride, which `view` refuses.
            flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
            for piece in flat.view(torch.uint8).split(PIECE_BYTES):
                yield piece.cpu().numpy().data


def read_offsets(path: Path) -> dict[str, int]:
    """Where in the file each tensor starts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, path.stat().st_size)))
    header.pop("__metadata__", None)
    return {key: 8 + length + entry["data_offsets"][0] for key, entry in header.items()}


def read_box(
    path: Path, offset: int, dtype: torch.dtype, shape: tuple[int, ...], box: Box, target: Tensor
) -> None:
    """Copy `box` of the tensor that starts at `offset` into `target`, of any dtype and device."""
    if not shape:
        shape, box, target = (1,), Box.whole((1,)), target[None]
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    size, row = dtype.itemsize, strides[0]
    offset += size * sum(at * stride for at, stride in zip(box.start, strides, strict=True))
    span = 1 + sum((n - 1) * stride for n, stride in zip(box.shape[1:], strides[1:], strict=True))
    pitch = span if (row - span) * size >= _GAP_BYTES else row
    with path.open("rb", buffering=0) as file:
        for rows in target.split(max(1, PIECE_BYTES // (pitch * size))):
            direct = rows.is_cpu and rows.dtype == dtype and rows.stride() == (pitch, *strides[1:])
            length = (len(rows) - 1) * pitch + span
            if direct and length == rows.numel():
                values = rows.as_strided((length,), (1,))
            else:
                direct, values = False, torch.empty(length, dtype=dtype, device="cpu")
            memory = values.view(torch.uint8).numpy().data
            run = len(memory) if pitch == row else span * size
            for index, start in enumerate(range(0, len(memory), run)):
                _fill(file, offset + index * row * size, memory[start : start + run])
            if not direct:
                rows.copy_(values.as_strided(rows.shape, (pitch, *strides[1:])))
            offset += len(rows) * row * size


def _fill(file: BinaryIO, offset: int, memory: memoryview) -> None:
    file.seek(offset)
    while memory:
        if not (count := file.readinto(memory)):  # type: ignore[attr-defined]
            raise OSError(f"{file.name} ends at byte {file.tell()}, inside a tensor")
        memory = memory[count:]
