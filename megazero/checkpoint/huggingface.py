"""Our parameters as the tensors of a Hugging Face model."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megazero.checkpoint.tensor_file import PIECE_BYTES
from megazero.config.hub import locate
from megazero.errors import UsageError
from megazero.sharding.boxes import Box, LocalChunk
from megazero.sharding.spec import ParamSpec

# Older files hold these masks and frequencies, which transformers computes anew too.
_DERIVED = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
_BLOCK = re.compile(r"^layers\.(\d+)\.")
_SCALES = "_scale_inv"  # After an FP8 matrix's name. Despite that name, they multiply it.


class TensorMap(Protocol):
    """This part of a ModelSpec."""

    @property
    def hf_names(self) -> Mapping[str, Sequence[str]]: ...

    @property
    def hf_transposed(self) -> bool: ...


@dataclass(frozen=True)
class Counterpart:
    """A Hugging Face tensor, and the box of our logical tensor that it is."""

    name: str
    box: Box
    transposed: bool  # It is kept as [in, out].
    stacked: bool = False  # The box is one expert of a stack, and the tensor only its matrix.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.box.shape[self.stacked :][:: -1 if self.transposed else 1]


def _pattern(name: str) -> str:
    return _BLOCK.sub("layers.{}.", name)


def counterparts(spec: ParamSpec, family: TensorMap) -> list[Counterpart]:
    """Empty for a parameter that the family does not know."""
    number, pattern = _BLOCK.match(spec.name), _pattern(spec.name)
    module, _, kind = pattern.rpartition(".")
    theirs = family.hf_names.get(pattern) or [
        f"{x}.{kind}" for x in family.hf_names.get(module, ())
    ]
    block, whole = number and number[1], Box.whole(spec.shape)
    stacked = any(name.count("{}") == 2 for name in theirs)
    transposed = family.hf_transposed and bool(number) and len(spec.shape) == 2
    if 1 < len(theirs) != len(spec.segments):
        names = [name.format(block, 0) for name in theirs]
        raise UsageError(
            f"{spec.name} has {max(1, len(spec.segments))} segments, and stands for the "
            f"{len(names)} tensors {', '.join(names)}; give it another name, or those segments"
        )
    boxes = [whole] * len(theirs)
    if len(theirs) > 1:
        lengths = [segment.length for segment in spec.segments]
        starts = accumulate(lengths, initial=0)
        boxes = [whole.along(int(stacked), *span) for span in zip(starts, lengths, strict=False)]
    parts = list(zip(theirs, boxes, strict=True))
    if not stacked:
        return [Counterpart(name.format(block), box, transposed) for name, box in parts]
    return [
        Counterpart(name.format(block, expert), box.along(0, expert, 1), False, True)
        for expert in range(spec.shape[0])
        for name, box in parts
    ]


def weight_files(name_or_dir: str) -> list[Path]:
    """The model's safetensors files, downloaded if need be."""
    try:
        return [locate(name_or_dir, "model.safetensors")]
    except UsageError as single:
        try:
            index = locate(name_or_dir, "model.safetensors.index.json")
        except UsageError:
            raise UsageError(f"{single}\nWeights are read from safetensors files only.") from None
    try:
        names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{index} is not an index of weights: {error!r}") from None
    return [locate(name_or_dir, name) for name in names]


class HuggingFaceWeights:
    """Reads just the boxes that are asked for."""

    def __init__(
        self,
        name_or_dir: str,
        family: TensorMap,
        *,
        tied: bool,
        scaled_block: tuple[int, int] | None = None,
    ) -> None:
        """As the model's config.json says. Matrices in FP8 have a scale for each `scaled_block`."""
        self._source, self._family, self._scaled_block = name_or_dir, family, scaled_block
        self._files: dict[str, Any] = {}
        for path in weight_files(name_or_dir):
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise UsageError(f"{path} is damaged: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)
        ends = [ParamSpec(f"{end}.weight", ()) for end in ("embedding", "output")]
        # Of a tied pair, the files may hold either or both.
        self._tied = [x.name for end in ends for x in counterparts(end, family)] if tied else []

    def has_own_head(self) -> bool:
        """Whether it says that it is tied, but holds two tables. transformers then unties it."""
        keys = list(filter(None, map(self._key, self._tied)))
        if len(keys) < 2:
            return False
        first, second = (self._files[key].get_slice(key) for key in keys)
        if first.get_shape() != second.get_shape():
            return True
        height, width = first.get_shape()
        rows = max(1, PIECE_BYTES // (4 * width))
        pieces = (slice(row, min(row + rows, height)) for row in range(0, height, rows))
        return not all(torch.equal(first[x].float(), second[x].float()) for x in pieces)

    def fingerprint(self) -> str:
        """Of one row of every tensor. Reading all could take minutes, and training changes that."""
        digest = hashlib.sha256()
        for key in sorted(key for key in self._files if not _DERIVED.fullmatch(key)):
            stored = self._files[key].get_slice(key)
            if shape := stored.get_shape():
                row = stored[shape[0] // 2 : shape[0] // 2 + 1] if len(shape) > 1 else stored[:]
                digest.update(f"{key} {shape}".encode() + row.float().numpy().tobytes())
        return digest.hexdigest()[:32]

    def knows(self, spec: ParamSpec) -> bool:
        return bool(counterparts(spec, self._family))

    def knows_buffer(self, spec: ParamSpec) -> bool:
        """One that only its module's name maps, as a user's may be, need not be in the files."""
        stored = any(self._key(theirs.name) for theirs in counterparts(spec, self._family))
        return stored or _pattern(spec.name) in self._family.hf_names

    def left_over(self, specs: Iterable[ParamSpec]) -> list[str]:
        """The files' tensors that none of these parameters reads."""
        names = [theirs.name for spec in specs for theirs in counterparts(spec, self._family)]
        used = set(map(self._key, (*names, *self._tied)))
        unused = (key for key in self._files if key.removesuffix(_SCALES) not in used)
        return [key for key in unused if not _DERIVED.fullmatch(key)]

    def read(self, chunk: LocalChunk) -> None:
        for theirs in counterparts(chunk.spec, self._family):
            if wanted := theirs.box.overlap(chunk.box):
                step = -1 if theirs.transposed else 1
                slices = wanted.within(theirs.box).slices[theirs.stacked :][::step]
                values = self._open(theirs.name, theirs.shape)[slices]
                if values.itemsize == 1 and (
                    values.is_floating_point() or chunk.view.is_floating_point()
                ):
                    values = self._dequantized(theirs, values, slices)
                target = chunk.view[wanted.within(chunk.box).slices]
                target.copy_(values.T if theirs.transposed else values)

    def _dequantized(self, theirs: Counterpart, values: Tensor, slices: Sequence[slice]) -> Tensor:
        block = self._scaled_block
        if not (block and values.is_floating_point() and len(slices) == 2):
            raise UsageError(
                f"{theirs.name} of {self._source} is quantised as {values.dtype}, and its "
                "config.json does not say how; use the model's 16-bit release"
            )
        blocks = tuple(-(-size // edge) for size, edge in zip(theirs.shape, block, strict=True))
        scales = self._open(theirs.name + _SCALES, blocks)[:].float()
        rows, columns = (
            torch.arange(own.start, own.stop, device="cpu") // edge
            for own, edge in zip(slices, block, strict=True)
        )
        return values.float().mul_(scales[rows][:, columns])

    def _key(self, name: str) -> str | None:
        # A model saved without its head, as GPT-2 was, lacks the first word of each name.
        return next((key for key in (name, name.partition(".")[2]) if key in self._files), None)

    def _open(self, name: str, shape: tuple[int, ...]) -> Any:
        names = (name, *self._tied) if name in self._tied else (name,)
        found = next(filter(None, map(self._key, names)), None)
        if found is None:
            raise UsageError(f"{self._source} has no tensor {name}")
        stored = self._files[found].get_slice(found)
        if tuple(stored.get_shape()) != shape:
            raise UsageError(
                f"{found} of {self._source} has the shape {tuple(stored.get_shape())}, "
                f"but its config.json calls for {shape}"
            )
        return stored
