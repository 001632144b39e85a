"""A checkpoint's weights as Hugging Face's files, a few megabytes at a time."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from megazero.checkpoint import storage
from megazero.checkpoint.huggingface import Counterpart, TensorMap, counterparts
from megazero.checkpoint.reader import Checkpoint
from megazero.checkpoint.tensor_file import PIECE_BYTES, encode
from megazero.errors import UsageError
from megazero.sharding.spec import ParamSpec

FILE_BYTES = 5 * 10**9  # A larger model goes into several files, with an index.


def write_weights(
    checkpoint: Checkpoint,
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

    def pieces(name: str, theirs: Counterpart) -> Iterator[Tensor]:
        dim, box = int(theirs.transposed), theirs.box
        if not box.shape:
            yield checkpoint.read(name).to(dtype)
            return
        rows = max(1, PIECE_BYTES // (4 * box.numel // box.shape[dim]))
        for first in range(0, box.shape[dim], rows):
            piece = box.along(dim, box.start[dim] + first, min(rows, box.shape[dim] - first))
            values = torch.empty(piece.shape, dtype=torch.float32, device="cpu")
            checkpoint.read_into(values, name, piece)
            if add_one_to_gains and name.endswith("norm.weight"):
                values += 1
            values = values.to(dtype)
            if dtype == torch.float16 and values.isinf().any():
                raise UsageError(f"{name} does not fit in float16; use --dtype bfloat16")
            yield values.T if theirs.transposed else values

    files: list[list[tuple[str, Counterpart]]] = []
    room = total = 0
    for spec in specs:
        for theirs in counterparts(spec, family):
            size = theirs.box.numel * dtype.itemsize
            if size > room:
                files.append([])
                room = FILE_BYTES
            files[-1].append((spec.name, theirs))
            room, total = room - size, total + size

    places: dict[str, str] = {}
    for number, held in enumerate(files, 1):
        part = f"-{number:05d}-of-{len(files):05d}" if len(files) > 1 else ""
        declared = {t.name: (dtype, t.box.shape[:: -1 if t.transposed else 1]) for _, t in held}
        values = chain.from_iterable(pieces(*tensor) for tensor in held)
        storage.write_file(path := folder / f"model{part}.safetensors", encode(declared, values))
        places |= dict.fromkeys(declared, path.name)
    if len(files) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
