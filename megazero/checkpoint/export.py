"""A checkpoint's weights as Hugging Face's files, a few megabytes at a time."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from megazero.checkpoint import storage
from megazero.checkpoint.huggingface import Counterpart, TensorMap, counterparts
from megazero.checkpoint.reader import Checkpoint
from megazero.checkpoint.tagged import note_unlisted_names, state_dict_names
from megazero.checkpoint.tensor_file import PIECE_BYTES, encode
from megazero.errors import UsageError
from megazero.sharding.boxes import Box
from megazero.sharding.spec import ParamSpec

FILE_BYTES = 5 * 10**9  # A larger model goes into several files, with an index.


class Weights(Protocol):
    """A checkpoint, or its adapters merged into their base."""

    def read_into(self, target: Tensor, name: str, box: Box) -> None: ...


@dataclass(frozen=True)
class _Export:
    stored: str  # Its name in the checkpoint.
    theirs: Counterpart
    dtype: torch.dtype
    add_one: bool = False


def write_weights(
    weights: Weights,
    specs: Sequence[ParamSpec],
    family: TensorMap,
    dtype: torch.dtype,
    folder: Path,
    *,
    add_one_to_gains: bool,
) -> None:
    """`add_one_to_gains` is for zero-centred gains, where the family has plain ones."""
    if unknown := [spec.name for spec in specs if not counterparts(spec, family)]:
        raise UsageError(f"hf_names has no name for {unknown[0]}, so the export would lose it")
    exports = [
        _Export(
            spec.name,
            theirs,
            # In 16 bits it would choose other experts.
            torch.float32 if spec.name.endswith(".expert_bias") else dtype,
            add_one_to_gains and spec.name.endswith("norm.weight"),
        )
        for spec in specs
        for theirs in counterparts(spec, family)
    ]
    _write_files(weights, exports, folder)


def write_state_dict(checkpoint: Checkpoint, dtype: torch.dtype, folder: Path) -> None:
    """An engine's tensors under the module's own names, with the parameters in `dtype`."""
    exports = []
    note_unlisted_names(checkpoint)
    for name, stored in state_dict_names(checkpoint).items():
        tensor = checkpoint.tensors[stored]
        theirs = Counterpart(name, Box.whole(tensor.shape), False)
        exports.append(_Export(stored, theirs, dtype if tensor.parameter else tensor.dtype))
    _write_files(checkpoint, exports, folder)


def _pieces(weights: Weights, export: _Export) -> Iterator[Tensor]:
    name, dtype, transposed = export.stored, export.dtype, export.theirs.transposed
    dim, box = int(transposed or export.theirs.stacked), export.theirs.box
    if not box.shape:
        scalar = torch.empty((), dtype=dtype, device="cpu")
        weights.read_into(scalar, name, box)
        yield scalar
    if not box.shape or not box.numel:
        return
    exact = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    rows = max(1, PIECE_BYTES // (4 * box.numel // box.shape[dim]))
    for first in range(0, box.shape[dim], rows):
        piece = box.along(dim, box.start[dim] + first, min(rows, box.shape[dim] - first))
        values = torch.empty(piece.shape, dtype=exact, device="cpu")
        weights.read_into(values, name, piece)
        if export.add_one:
            values += 1
        cast = values.to(dtype)
        if dtype == torch.float16 and (cast.isinf() != values.isinf()).any():
            raise UsageError(f"{name} does not fit in float16; use --dtype bfloat16")
        yield cast.T if transposed else cast


def _write_files(weights: Weights, exports: Sequence[_Export], folder: Path) -> None:
    files: list[list[_Export]] = []
    room = total = 0
    for export in exports:
        size = export.theirs.box.numel * export.dtype.itemsize
        if size > room or not files:
            files.append([])
            room = FILE_BYTES
        files[-1].append(export)
        room, total = room - size, total + size

    places: dict[str, str] = {}
    for number, held in enumerate(files, 1):
        part = f"-{number:05d}-of-{len(files):05d}" if len(files) > 1 else ""
        declared = {x.theirs.name: (x.dtype, x.theirs.shape) for x in held}
        values = chain.from_iterable(_pieces(weights, export) for export in held)
        path = folder / f"model{part}.safetensors"
        storage.write_file(path, encode(declared, values, portable=True))
        places |= dict.fromkeys(declared, path.name)
    if len(files) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
