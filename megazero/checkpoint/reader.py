"""Loading: each rank reads the boxes that it holds, from whichever ranks wrote them."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megazero.checkpoint import storage
from megazero.checkpoint.errors import DamagedCheckpoint, together
from megazero.checkpoint.manifest import SHARD, Manifest, box_key, shard_name
from megazero.checkpoint.tensor_file import PIECE_BYTES, read_box, read_offsets
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.sharding.boxes import Box, LocalChunk

if TYPE_CHECKING:
    from megazero.zero.param_group import FlatParamGroup
    from megazero.zero.state import ShardedState

# The names of an update rule's state, with what they start from.
OptimizerState = Mapping[str, float]


class Checkpoint:
    """One checkpoint's folder. Nothing here communicates; `verify` it before trusting a read."""

    def __init__(self, folder: Path) -> None:
        self.folder = storage.located(folder)
        self._manifest = manifest = Manifest.read(self.folder)
        self.metadata, self.tensors = manifest.metadata, manifest.tensors
        self._offsets = cache(lambda shard: read_offsets(self.path(shard)))
        self._cuts = cache(lambda number: np.array(manifest.cuts[number], np.int64))

    def has(self, name: str) -> bool:
        return name in self._manifest.files

    def path(self, name: str) -> Path:
        """Of one of its files."""
        if not self.has(name):
            raise DamagedCheckpoint(f"{self.folder} was saved without {name}")
        return self.folder / name

    def verified_path(self, name: str) -> Path:
        """The same, after a check of that file alone."""
        path, file, size = self.path(name), self._manifest.files[name], self._manifest.block_size
        for block, expected in enumerate(file.crc32):
            start, stop = block * size, min((block + 1) * size, file.size)
            if problem := self._check_block(name, start, stop, expected):
                raise DamagedCheckpoint(f"{path} {problem}")
        return path

    def read(self, name: str, state: str | None = None) -> Tensor:
        """A whole tensor, or that optimizer `state` of it, on the CPU."""
        stored = self.tensors[name]
        dtype = stored.dtype if state is None else torch.float32
        whole = torch.empty(stored.shape, dtype=dtype, device="cpu")
        self.read_into(whole, name, Box.whole(stored.shape), state)
        return whole

    def read_into(self, target: Tensor, name: str, box: Box, state: str | None = None) -> None:
        dtype = self.tensors[name].dtype if state is None else torch.float32
        for writer, held in self._boxes(name, box):
            shard, key = shard_name(writer, state is not None), box_key(name, held, state)
            offset, wanted = self._offsets(shard).get(key), held.overlap(box)
            if offset is None or wanted is None:
                raise DamagedCheckpoint(f"{self.folder / shard} lacks {key}")
            into = target.detach()[wanted.within(box).slices]
            read_box(self.path(shard), offset, dtype, held.shape, wanted.within(held), into)

    def verify(self, *, optimizer: bool = True, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the bytes. In the layout that saved, it is near its own."""
        size = self._manifest.block_size
        files = {
            name: file
            for name, file in self._manifest.files.items()
            if optimizer or not (SHARD.fullmatch(name) and name.startswith("optimizer"))
        }
        total, passed = sum(file.size for file in files.values()), 0
        for name, file in files.items():
            for block, expected in enumerate(file.crc32):
                start, stop = block * size, min((block + 1) * size, file.size)
                if (passed + (start + stop) // 2) * ranks // total == rank and (
                    problem := self._check_block(name, start, stop, expected)
                ):
                    raise DamagedCheckpoint(f"{self.folder / name} {problem}{self._lost(name)}")
            passed += file.size

    def _check_block(self, name: str, start: int, stop: int, expected: int) -> str | None:
        path, saved, checksum = self.folder / name, self._manifest.files[name].size, 0
        try:
            if (size := path.stat().st_size) != saved:
                return f"has {size} bytes, and was saved with {saved}"
            with path.open("rb") as file:
                file.seek(start)
                for at in range(start, stop, PIECE_BYTES):
                    checksum = zlib.crc32(file.read(min(PIECE_BYTES, stop - at)), checksum)
        except FileNotFoundError:
            return "is missing"
        except OSError as error:
            return f"cannot be read: {error.strerror}"
        return None if checksum == expected else f"fails its checksum in bytes {start} to {stop}"

    def _lost(self, file: str) -> str:
        """Name a tensor that a damaged shard no longer lists, if its header can be read."""
        if not (shard := SHARD.fullmatch(file)):
            return ""
        try:
            keys = read_offsets(self.folder / file)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return ""
        for name, tensor in self.tensors.items():
            for state in tensor.state if shard[1] == "optimizer" else (None,):
                for _, box in self._boxes(name, Box.whole(tensor.shape), writer=int(shard[2])):
                    if (key := box_key(name, box, state)) not in keys:
                        return f"; it lacks {key}"
        return ""

    def _boxes(self, name: str, box: Box, writer: int | None = None) -> Iterator[tuple[int, Box]]:
        """The stored boxes that meet `box`, each with the rank that wrote it."""
        if box.numel == 0:
            return
        cut: NDArray[np.int64] = self._cuts(self.tensors[name].cut)
        dims = len(box.shape)
        starts, shapes = cut[:, 1 : 1 + dims], cut[:, 1 + dims :]
        meets = ((starts < np.add(box.start, box.shape)) & (starts + shapes > box.start)).all(1)
        for rank, *entry in cut[meets if writer is None else cut[:, 0] == writer].tolist():
            yield rank, Box(tuple(entry[:dims]), tuple(entry[dims:]))


def open_checkpoint(folder: Path, topology: Topology, *, optimizer: bool = True) -> Checkpoint:
    """Collective. The ranks check its files between them, and all raise on any damage.

    Without `optimizer`, the files of the optimizer's state are not needed.
    """

    def verified() -> Checkpoint:
        checkpoint = Checkpoint(folder)
        checkpoint.verify(optimizer=optimizer, rank=topology.world.rank, ranks=topology.world.size)
        return checkpoint

    return together(topology, f"checking {folder}", verified)


def load_state(
    checkpoint: Checkpoint,
    state: "ShardedState",
    optimizer_state: OptimizerState | Callable[["FlatParamGroup"], OptimizerState] | None = None,
    *,
    strict: bool = True,
) -> None:
    """Collective. Set the weights and, given an update rule's `state`, that and the step counts.

    Where units have rules of their own, a function gives each one's state. Unless `strict`, a
    parameter that only one side has is passed over. A checkpoint that does not fit is refused
    before anything changes.
    """
    topology, stored = state.placement.topology, checkpoint.tensors
    states = {
        unit: optimizer_state(unit) if callable(optimizer_state) else optimizer_state
        for unit in state.units
    }
    ours = {
        spec.name: (spec.shape, None if kinds is None else list(kinds))
        for unit, kinds in states.items()
        for spec in unit.specs
    }
    if problems := list(_misfits(checkpoint, state.gather_by_name(ours), strict)):
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise UsageError(f"{checkpoint.folder} does not fit: {'; '.join(problems[:5])}{more}")

    def read(chunk: LocalChunk, kind: str | None = None) -> None:
        if (tensor := stored.get(chunk.spec.name)) and kind in (None, *tensor.state):
            checkpoint.read_into(chunk.view, chunk.spec.name, chunk.box, kind)

    def read_unit(unit: "FlatParamGroup") -> None:
        steps = [
            stored[s.spec.name].steps if s.spec.name in stored else 0 for s in unit.sharded_params
        ]
        if unit.trainable or any(steps):  # One that was frozen since may be unfrozen again.
            unit.add_master()
        for chunk in unit.local_chunks(unit.weights):
            read(chunk)
        if (kinds := states[unit]) is None:
            return
        unit.steps.copy_(torch.tensor(steps))
        for kind, start in kinds.items():
            if any(steps) or kind in unit.state:
                for chunk in unit.local_chunks(unit.add_state(kind, start).fill_(start)):
                    read(chunk, kind)

    state.synchronize()
    together(topology, f"loading {checkpoint.folder}", lambda: list(map(read_unit, state.units)))
    state.fill(lambda _: None)  # The shards are set: this hands them to the model.


def _misfits(checkpoint: Checkpoint, parameters: Mapping[str, Any], strict: bool) -> Iterator[str]:
    """`parameters` are the model's: each one's shape, and its optimizer state if that is loaded."""
    for name, (shape, optimizer_state) in parameters.items():
        if (tensor := checkpoint.tensors.get(name)) is None:
            if strict:
                yield f"it has no tensor {name}"
        elif tensor.shape != tuple(shape):
            yield f"its {name} has the shape {tensor.shape}, and the model's {tuple(shape)}"
        elif optimizer_state is not None and tensor.steps and {*tensor.state} != {*optimizer_state}:
            yield (
                f"its optimizer kept {list(tensor.state)} for {name}, "
                f"and this one keeps {list(optimizer_state)}"
            )
    for name, tensor in checkpoint.tensors.items():
        if strict and tensor.parameter and name not in parameters:
            yield f"the model has no parameter {name}"
