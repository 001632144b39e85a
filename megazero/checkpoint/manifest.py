"""What a checkpoint holds, and in which files. docs/checkpoints.md describes the format."""

import json
import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megazero import __version__
from megazero.checkpoint.errors import DamagedCheckpoint
from megazero.errors import UsageError
from megazero.sharding.boxes import Box

MANIFEST = "manifest.json"
FORMAT = "megazero checkpoint"
VERSION = 1
SHARD = re.compile(r"(model|optimizer)_([0-9]{5,})\.safetensors")


def shard_name(writer: int, optimizer: bool) -> str:
    return f"{'optimizer' if optimizer else 'model'}_{writer:05d}.safetensors"


def box_key(name: str, box: Box, state: str | None) -> str:
    """What a box of a tensor, or of its optimizer `state`, is called inside a shard."""
    ranges = ",".join(f"{span.start}:{span.stop}" for span in box.slices)
    return f"{name}[{ranges}]" if state is None else f"{state}/{name}[{ranges}]"


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    parameter: bool
    cut: int  # Its place among the manifest's cuts.
    state: tuple[str, ...] = ()  # The optimizer's: fp32, of the same shape and cut.
    steps: int = 0


@dataclass(frozen=True)
class StoredFile:
    size: int
    crc32: list[int]  # One for each block, so that many ranks can share the check of one file.


@dataclass(frozen=True)
class Manifest:
    metadata: Any
    tensors: Mapping[str, StoredTensor]
    # A cut lists a tensor's boxes as [writer, *start, *shape]. Tensors that are sharded alike
    # share one, so the manifest grows with tensors + ranks, and not with their product.
    cuts: list[list[list[int]]]
    files: Mapping[str, StoredFile]
    block_size: int

    def encode(self) -> bytes:
        tensors = {
            name: vars(tensor) | {"dtype": str(tensor.dtype).removeprefix("torch.")}
            for name, tensor in self.tensors.items()
        }
        files = {name: vars(file) for name, file in self.files.items()}
        fields = {"format": FORMAT, "version": VERSION, "written_by": __version__, **vars(self)}
        fields |= {"tensors": tensors, "files": files}
        body = "".join(f',\n"{key}": {json.dumps(value)}' for key, value in fields.items())
        return _sealed(f"{body}}}\n".encode())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            content = path.read_bytes()
            fields = json.loads(content)
            if fields["format"] != FORMAT:
                raise ValueError(f"its format is {fields['format']!r}")
            if fields["version"] > VERSION:
                raise UsageError(
                    f"{folder} is in checkpoint format {fields['version']}, and this megazero "
                    f"reads formats up to {VERSION}; upgrade megazero"
                )
            manifest = cls(
                fields["metadata"],
                {name: _tensor(name, entry) for name, entry in fields["tensors"].items()},
                fields["cuts"],
                {inside(n): StoredFile(f["size"], f["crc32"]) for n, f in fields["files"].items()},
                fields["block_size"],
            )
            manifest.check()
            if content != _sealed(content[content.index(b",") :]):
                raise ValueError("it does not match its checksum")
        except UsageError:
            raise
        except OSError as error:
            raise DamagedCheckpoint(f"{path} cannot be read: {error.strerror}") from None
        except KeyError as error:
            raise DamagedCheckpoint(f"{path} is damaged: it lacks {error}") from None
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise DamagedCheckpoint(f"{path} is damaged: {error}") from None
        return manifest

    def check(self) -> None:
        """Raise a ValueError unless every element has a box, and every byte a checksum."""
        checked = set()
        for name, tensor in self.tensors.items():
            if (kind := (tensor.cut, tensor.shape, bool(tensor.state))) in checked:
                continue
            checked.add(kind)
            cut = self.cuts[tensor.cut]
            stored = sum(math.prod(entry[1 + len(tensor.shape) :]) for entry in cut)
            if stored != math.prod(tensor.shape):
                raise ValueError(f"it has {stored} elements of {name}, of shape {tensor.shape}")
            shards = {shard_name(e[0], which) for e in cut for which in (False, bool(tensor.state))}
            if unlisted := shards - self.files.keys():
                raise ValueError(f"it does not list {min(unlisted)}, which holds part of {name}")
        for name, file in self.files.items():
            if self.block_size < 1 or len(file.crc32) != -(-file.size // self.block_size):
                raise ValueError(f"its checksums do not cover {name}")


def inside(name: str) -> str:
    """`name`, if it is a path that stays within a checkpoint's folder."""
    if "\\" in name or "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"the file name {name!r} points outside the checkpoint's folder")
    return name


def _sealed(rest: bytes) -> bytes:
    """The first key is the checksum of every byte after its value."""
    return b'{"crc32": %d' % zlib.crc32(rest) + rest


def _tensor(name: str, entry: Mapping[str, Any]) -> StoredTensor:
    """Keys that a later release has added are ignored."""
    if not isinstance(dtype := vars(torch).get(entry["dtype"]), torch.dtype):
        raise ValueError(f"{name} has the unknown dtype {entry['dtype']!r}")
    shape, state = tuple(entry["shape"]), tuple(entry["state"])
    return StoredTensor(shape, dtype, entry["parameter"], entry["cut"], state, entry["steps"])
