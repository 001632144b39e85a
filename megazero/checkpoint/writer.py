"""Saving: each rank writes the boxes that it owns, and the first one commits them."""

import json
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megazero.checkpoint import storage
from megazero.checkpoint.errors import together
from megazero.checkpoint.manifest import (
    MANIFEST,
    SHARD,
    Manifest,
    StoredFile,
    StoredTensor,
    box_key,
    inside,
    shard_name,
)
from megazero.checkpoint.tensor_file import encode
from megazero.errors import RunError, UsageError
from megazero.sharding.boxes import Box

if TYPE_CHECKING:
    from megazero.zero.state import ShardedState


@dataclass(frozen=True)
class Contents:
    """What to save. All but `state` and `leave_out` is taken from the first rank."""

    state: "ShardedState"  # Its weights, its optimizer state and its step counts.
    metadata: Any = None  # Anything that JSON can hold.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # Whole ones, such as buffers.
    files: Mapping[str, bytes] = field(default_factory=dict)  # By path within the checkpoint.
    leave_out: Collection[str] = ()  # Names of parameters.


def save_checkpoint(
    contents: Contents, folder: Path, pointer: tuple[str, str] | None = None
) -> None:
    """Collective. `pointer` is the name and the text of a file beside `folder`, written last."""
    Save(contents, folder, pointer).finish()


class Save:
    """A checkpoint on its way to the disk. All ranks make it together, and `finish` it together.

    In the `background` a thread writes a copy, and the state may change as soon as this is made.
    A checkpoint that has the name already is replaced, or moved into the folder `aside`.
    """

    def __init__(
        self,
        contents: Contents,
        folder: Path,
        pointer: tuple[str, str] | None = None,
        *,
        background: bool = False,
        aside: Path | None = None,
    ) -> None:
        self.folder, self._pointer, self._aside = folder, pointer, aside
        self._topology = topology = contents.state.placement.topology
        self._first, self._activity = topology.world.rank == 0, f"saving {folder}"
        contents.state.synchronize()
        self._refuse_after_mismatch()
        parameters = contents.state.gather_by_name(_describe_parameters(contents))
        staged = together(topology, self._activity, lambda: self._prepare(contents, parameters))
        staged, parameters = topology.world.broadcast_object([staged, parameters])
        self._staged = folder.with_name(staged)
        self._tensors = {
            name: StoredTensor(tuple(shape), getattr(torch, dtype), True, 0, tuple(state), steps)
            for name, (shape, dtype, state, steps) in parameters.items()
        }
        self._boxes: dict[str, list[list[int]]] = {name: [] for name in parameters}
        self._shards: dict[str, dict[str, Tensor]] = {}
        self._files = dict(contents.files) if self._first else {}
        together(topology, self._activity, lambda: self._collect(contents, background))
        self._writing: Future[dict[str, StoredFile]] | None = None
        if background:
            thread = ThreadPoolExecutor(1, "megazero-save")
            self._writing = thread.submit(self._write)
            thread.shutdown(wait=False)

    @property
    def writing(self) -> bool:
        """Whether this rank's thread is still at work."""
        return self._writing is not None and not self._writing.done()

    def finish(self) -> None:
        """Afterwards the checkpoint is complete and on the disk, or all ranks have raised."""
        topology, write = self._topology, self._writing.result if self._writing else self._write
        try:
            files = together(topology, self._activity, write)
            receipts = topology.world.all_gather_object(_receipt(self._boxes, files))
            together(topology, self._activity, lambda: self._commit(receipts))
        except RunError:
            if self._first:
                storage.remove(self._staged)  # The disk may well be full.
            raise

    def _refuse_after_mismatch(self) -> None:
        """The watchdog takes a second to notice one, in which a save could replace a sound one."""
        topology, seen = self._topology, dict[str, tuple[int, int]]()
        for rank, digests in enumerate(topology.world.all_gather_object(topology.watchdog.digests)):
            for place, digest in digests.items():
                peer, theirs = seen.setdefault(place, (rank, digest))
                if theirs != digest:
                    raise RunError(
                        f"{self.folder} is not saved: ranks {peer} and {rank} have issued "
                        "different collectives, which may have spoiled the weights"
                    )

    def _prepare(self, contents: Contents, parameters: Collection[str]) -> str:
        if not self._first:
            return ""
        try:
            self._metadata = json.loads(json.dumps(contents.metadata))
            for name in contents.files:
                if inside(name) == MANIFEST or SHARD.fullmatch(name):
                    raise ValueError(f"the format keeps the file name {name} for itself")
            if twice := contents.tensors.keys() & parameters:
                raise ValueError(f"{min(twice)} names a parameter and another tensor")
            if self.folder.is_file() or (self._pointer and self._pointer[0] == self.folder.name):
                raise ValueError("that is the name of a file")
        except (TypeError, ValueError) as error:
            raise UsageError(f"cannot save {self.folder}: {error}") from None
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        storage.tidy(self.folder.parent)
        return storage.unfinished(self.folder).name

    def _collect(self, contents: Contents, copy: bool) -> None:
        state, rank = contents.state, self._topology.world.rank

        def add(name: str, box: Box, values: Tensor, kind: str | None = None) -> None:
            if copy:  # From a GPU this goes to pinned memory, which the next save reuses.
                values = values.detach().to("cpu", non_blocking=True, copy=True)
            shard = self._shards.setdefault(shard_name(rank, kind is not None), {})
            shard[box_key(name, box, kind)] = values
            if kind is None:
                self._boxes[name].append([*box.start, *box.shape])

        for unit in state.units:
            names = [spec.name for spec in unit.specs if spec.name in self._tensors]
            kinds = dict.fromkeys(kind for name in names for kind in self._tensors[name].state)
            for kind in (None, *kinds):
                for chunk in state.owned(unit, unit.weights if kind is None else unit.state[kind]):
                    stored = self._tensors.get(chunk.spec.name)
                    if stored and kind in (None, *stored.state):
                        add(chunk.spec.name, chunk.box, chunk.view, kind)
        for name, tensor in contents.tensors.items() if self._first else ():
            self._tensors[name] = StoredTensor(tuple(tensor.shape), tensor.dtype, False, 0)
            self._boxes[name] = []
            if tensor.numel():
                add(name, Box.whole(tuple(tensor.shape)), tensor.to_dense().resolve_conj())
        if copy and self._topology.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _write(self) -> dict[str, StoredFile]:
        """Touches only this rank's memory and files, so any thread may run it."""
        self._staged.mkdir(parents=True, exist_ok=True)
        written = {}
        for name, content in self._files.items():
            path = self._staged / name
            path.parent.mkdir(parents=True, exist_ok=True)
            written[name] = storage.write_file(path, [content])
            for parent in Path(name).parents:
                storage.sync_folder(self._staged / parent)
        while self._shards:
            name, tensors = self._shards.popitem()
            # The widest first, so that each is aligned for those who map the file.
            keys = sorted(tensors, key=lambda key: -tensors[key].itemsize)
            declared = {key: (tensors[key].dtype, tuple(tensors[key].shape)) for key in keys}
            pieces = encode(declared, map(tensors.pop, keys))
            written[name] = storage.write_file(self._staged / name, pieces)
        return written

    def _commit(self, receipts: list[dict[str, Any]]) -> None:
        if not self._first:
            return
        manifest = join_receipts(receipts, self._tensors, self._metadata)
        for name in manifest.files:
            if not (self._staged / name).is_file():
                raise RunError(
                    f"{self._activity} failed: rank 0 cannot see {name}, which another rank "
                    "wrote; save to a file system that all machines share"
                )
        storage.write_file(self._staged / MANIFEST, [manifest.encode()])
        storage.publish(self._staged, self.folder, self._aside)
        if self._pointer:
            storage.replace_file(self.folder.with_name(self._pointer[0]), self._pointer[1].encode())


def _describe_parameters(contents: Contents) -> dict[str, Any]:
    """Shape, dtype, optimizer state and steps. State that no step has touched is not stored."""
    described = {}
    for unit in contents.state.units:
        dtype = str(unit.weights.dtype).removeprefix("torch.")
        state = [name for name in unit.state if name != "master"]
        for sharded, steps in zip(unit.sharded_params, unit.steps.tolist(), strict=True):
            if (spec := sharded.spec).name not in contents.leave_out:
                described[spec.name] = spec.shape, dtype, state if steps else [], int(steps)
    return described


def _receipt(boxes: Mapping[str, list[list[int]]], files: Mapping[str, StoredFile]) -> Any:
    """What a rank wrote, in a few bytes a tensor: each distinct list of boxes is sent once."""
    shares: dict[tuple[tuple[int, ...], ...], int] = {(): 0}
    held = [shares.setdefault(tuple(map(tuple, own)), len(shares)) for own in boxes.values()]
    return {"shares": list(shares), "held": held, "files": {n: vars(f) for n, f in files.items()}}


def join_receipts(
    receipts: list[dict[str, Any]], tensors: Mapping[str, StoredTensor], metadata: Any
) -> Manifest:
    # Only the first rank lists the whole tensors, which come after the parameters.
    rows = (each["held"] + [0] * (len(tensors) - len(each["held"])) for each in receipts)
    distinct: dict[tuple[int, ...], int] = {}
    numbered = {
        name: replace(tensor, cut=distinct.setdefault(held, len(distinct)))
        for (name, tensor), held in zip(tensors.items(), zip(*rows, strict=True), strict=True)
    }
    cuts = [
        [[rank, *box] for rank, share in enumerate(held) for box in receipts[rank]["shares"][share]]
        for held in distinct
    ]
    files = {name: StoredFile(**file) for each in receipts for name, file in each["files"].items()}
    manifest = Manifest(metadata, numbered, cuts, files, storage.BLOCK_SIZE)
    manifest.check()
    return manifest
