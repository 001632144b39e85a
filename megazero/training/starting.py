"""Which checkpoint a command starts from.

A command that resumes in place, with one folder for --load and --save, takes the newest. Any other
names a starting point: a rollback, a branch, a fine-tune. A requeue repeats that command, and must
not go back there each time. So checkpoints record their command's starting point, as their origin,
and a command that finds its own origin under --save goes on from the newest checkpoint there.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from megazero.checkpoint import series
from megazero.checkpoint.reader import Checkpoint
from megazero.config.run import CheckpointConfig
from megazero.errors import UsageError
from megazero.training.changes import is_finished, training_changes
from megazero.training.run_metadata import (
    RunMetadata,
    from_pretraining,
    run_id_of,
    stored_record,
    stored_settings,
)


@dataclass(frozen=True)
class Request:
    """What the flags name."""

    path: Path  # A run's folder, or one checkpoint.
    finetune: bool
    folders: list[str]  # Its checkpoints, to try in turn.
    notices: list[str]


@dataclass(frozen=True)
class Origin:
    path: str
    finetune: bool
    run_id: str | None = None  # Of the checkpoint that was there, if one was.
    iteration: int | None = None
    optimizer: bool = True  # Whether its optimizer state was to be loaded.


@dataclass(frozen=True)
class Start:
    """One rank chooses it and sends it to the others, so its fields are plain JSON."""

    folders: list[str] = field(default_factory=list)  # To try in turn. Empty for a new run.
    notices: list[str] = field(default_factory=list)
    run_id: str | None = None  # Falling back past a damaged checkpoint stays within this run.
    finetune: bool = False
    named: bool = False  # The flags name this very checkpoint, and not its run.
    requeued: bool = False
    origin: dict[str, Any] | None = None


def requested(config: CheckpointConfig) -> Request | None:
    request, path = None, Path(config.load or "")
    # Megatron's scripts give --finetune beside --pretrained-checkpoint, and mean that one.
    own = is_same(path, config.save) or lies_in(path, config.save)
    finetune = config.finetune and not (config.pretrained and own)
    if config.load and config.step:
        if path.name != series.folder_of(path, config.step).name:
            path = series.folder_of(path, config.step)
        there = config.step in series.iterations_in(path.parent)
        return Request(path, finetune, [str(path)] * there, [])
    if config.load:
        request = Request(path, finetune, *series.candidates(path))
    if config.pretrained and not (request and request.folders):
        path = Path(config.pretrained)
        return Request(path, True, *series.candidates(path, "--pretrained-checkpoint"))
    return request


def choose_start(metadata: RunMetadata) -> Start:
    """Reads manifests, and changes nothing."""
    config = metadata.job.config
    request, save = requested(config.checkpoint), config.checkpoint.save
    if request is None:
        return Start()
    source, notices = series.first_readable(request.folders), request.notices
    origin = None
    if save and (request.finetune or not is_same(request.path, save)):
        optimizer = request.finetune or config.checkpoint.load_optimizer
        origin = replace(_origin_at(request, source), optimizer=optimizer)
        if requeued := _requeued(metadata, origin, Path(save), notices):
            return requeued
        _refuse_burying(config.checkpoint, request, Path(save))
    if not request.folders:
        refuse_missing(config.checkpoint, request)
        lack, model = f"--load {request.path} holds no checkpoint", config.training.init_from_hf
        if request.finetune and model is None:
            raise UsageError(f"--finetune needs weights, and {lack}")
        weights = f"the weights of {model}" if model else "fresh weights"
        notices.append(f"{lack}: starting from scratch, with {weights}")
    return Start(
        request.folders,
        notices,
        run_id=run_id_of(source) if source else None,
        finetune=request.finetune,
        named=request.folders == [str(request.path)],
        origin=asdict(origin) if origin else None,
    )


def refuse_missing(config: CheckpointConfig, request: Request) -> None:
    """The request has found no checkpoint. Raise if the flags insist on one."""
    if step := config.step:
        there = series.iterations_in(request.path.parent)
        nearest = sorted(sorted(there, key=lambda iteration: abs(iteration - step))[:5])
        has = f"the nearest are {', '.join(map(str, nearest))}" if there else "it holds none"
        raise UsageError(f"--load {config.load} holds no checkpoint of --ckpt-step {step}; {has}")
    if config.pretrained:
        raise UsageError(f"--pretrained-checkpoint {request.path} holds no checkpoint")
    if config.exit_on_missing:
        raise UsageError(
            f"--load {request.path} holds no checkpoint; to start afresh, leave out "
            "--exit-on-missing-checkpoint"
        )


def _refuse_burying(config: CheckpointConfig, request: Request, save: Path) -> None:
    """As in Megatron, a base model counts as a checkpoint, but not once the run has its own."""
    fell_back = config.load and is_same(request.path, config.pretrained)
    if config.exit_on_missing and fell_back and series.iterations_in(save):
        raise UsageError(
            f"--load {config.load} holds no checkpoint, and --save {save} does; to start again "
            "from --pretrained-checkpoint, leave out --exit-on-missing-checkpoint"
        )


def lies_in(checkpoint: Path, root: str | Path | None) -> bool:
    """Either may be reached through a link."""
    return is_same(checkpoint.parent, root) or is_same(checkpoint.resolve().parent, root)


def is_same(path: Path, other: str | Path | None) -> bool:
    return other is not None and path.resolve() == Path(other).resolve()


def _origin_at(request: Request, source: Checkpoint | None) -> Origin:
    path = str(request.path.resolve())
    if source is None:
        return Origin(path, request.finetune)
    progress = stored_record(source)["progress"]
    return Origin(path, request.finetune, progress["run_id"], progress["iteration"])


def _requeued(
    metadata: RunMetadata, wanted: Origin, save: Path, notices: list[str]
) -> Start | None:
    """The start from --save, if this very command saved its newest checkpoint."""
    try:
        folders, found = series.candidates(save, "--save")
    except UsageError:  # Whatever is there, it is not this command's.
        return None
    newest = series.first_readable(folders)
    if newest is None or not from_pretraining(newest):
        return None
    record, origin = stored_record(newest), _origin_of(newest)
    if origin is None or not _is_same_start(origin, wanted, record):
        return None
    since = 0 if wanted.finetune else origin.iteration or wanted.iteration or 0
    if changes := training_changes(metadata, record, since):
        what = f"starting from {wanted.path} again, and not going on from {newest.folder}"
        if wanted.finetune and wanted.run_id == run_id_of(newest):
            what = f"starting a new fine-tune from the last one's weights, now at {wanted.path}"
        notices.append(f"{what}, as the command has changed: {changes[0]}")
        return None
    found.append(
        f"this command has already started from {wanted.path}, so it goes on from --save {save}"
    )
    kept = origin if origin.run_id else wanted
    return Start(folders, found, run_id_of(newest), requeued=True, origin=asdict(kept))


def _origin_of(checkpoint: Checkpoint) -> Origin | None:
    if "origin" in checkpoint.metadata:
        stored = checkpoint.metadata["origin"]
        known = Origin.__dataclass_fields__
        return stored and Origin(**{name: stored[name] for name in known if name in stored})
    with suppress(UsageError):  # An older checkpoint has only its command's flags.
        settings = stored_settings(checkpoint)
        if load := settings.get("load"):
            finetune = settings.get("finetune", False)
            optimizer = finetune or not settings.get("no_load_optim")
            return Origin(str(Path(load).resolve()), finetune, optimizer=optimizer)
    return None


def _is_same_start(origin: Origin, wanted: Origin, record: dict[str, Any]) -> bool:
    if (origin.finetune, origin.optimizer) != (wanted.finetune, wanted.optimizer):
        return False
    same_path, progress = origin.path == wanted.path, record["progress"]
    # The starting point is gone, or a fine-tune in place has put its own checkpoints there.
    if wanted.run_id is None or (wanted.finetune and wanted.run_id == progress["run_id"]):
        return same_path
    if (origin.run_id, origin.iteration) == (wanted.run_id, wanted.iteration):
        return True
    if wanted.run_id == progress["run_id"] and (wanted.iteration or 0) > progress["iteration"]:
        return False  # One run that moves between two folders, and is further on under --load.
    # The run that it started from has trained on since. That calls for a new start only later.
    return same_path and not is_finished(record) and origin.run_id in (None, wanted.run_id)
