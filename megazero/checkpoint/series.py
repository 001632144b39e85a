"""A run's folder of checkpoints, under Megatron's names."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from megazero.checkpoint import storage, tagged
from megazero.checkpoint.errors import DamagedCheckpoint
from megazero.checkpoint.manifest import MANIFEST, SHARD
from megazero.checkpoint.reader import Checkpoint
from megazero.errors import UsageError
from megazero.log import logger

POINTER = "latest_checkpointed_iteration.txt"
_THEN_IMPORT = "give the weights, with the model's config.json, to --init-from-hf"
FROM_AN_ENGINE = f"write it out with `megazero export`, and {_THEN_IMPORT}"
_NAME = re.compile(r"iter_([0-9]{7}|[1-9][0-9]{7,})")


def folder_of(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def iterations_in(root: Path) -> list[int]:
    """The newest first."""
    matches = map(_NAME.fullmatch, storage.names_in(root))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def find_megatrons(root: Path) -> Path | None:
    """A checkpoint of Megatron-LM in `root`, or `root` itself. Its folders are named as ours."""
    for folder in (root, root / "release", *(folder_of(root, n) for n in iterations_in(root))):
        names = () if (folder / MANIFEST).exists() else storage.names_in(folder)
        if any(name.startswith("mp_rank_") or name.endswith(".distcp") for name in names):
            return folder
    return None


def candidates(root: Path, flag: str = "--load") -> tuple[list[str], list[str]]:
    """The checkpoints to try in turn, and any notices. `root` may itself be a checkpoint."""
    try:
        if root.exists() and not root.is_dir():
            raise UsageError(f"{flag} {root} is a file; give the folder that --save named")
        names = storage.names_in(root)
        if "config.json" not in names:  # Trainer may have saved the whole model beside it.
            tagged.refuse_deepspeeds(root, _THEN_IMPORT)
        if megatrons := find_megatrons(root):
            raise UsageError(
                f"{flag} {root} holds a checkpoint of Megatron-LM ({megatrons}), which megazero "
                "does not read; convert it to a Hugging Face model, and use --init-from-hf"
            )
    except OSError as error:
        raise UsageError(f"cannot read {flag} {root}: {error.strerror}") from None
    iterations, notices = iterations_in(root), []
    if not iterations and POINTER not in names:
        if MANIFEST in names or any(map(SHARD.fullmatch, names)) or _NAME.fullmatch(root.name):
            return [str(root)], []
        _refuse_other_formats(root, names, flag)
    if POINTER in names:
        try:
            latest = int((root / POINTER).read_text())
            iterations = [latest, *(older for older in iterations if older < latest)]
        except (ValueError, OSError):
            notices.append(f"{root / POINTER} does not hold an iteration")
            if not iterations:
                raise UsageError(f"{notices[0]}, and no checkpoint lies beside it") from None
    return [str(folder_of(root, iteration)) for iteration in iterations], notices


def first_readable(folders: Iterable[str]) -> Checkpoint | None:
    """The first whose manifest is intact. Its other files are not checked."""
    for folder in folders:
        with suppress(DamagedCheckpoint):
            return Checkpoint(Path(folder))
    return None


def first_sound(
    folders: list[str],
    open_verified: Callable[[Path], Checkpoint],
    notices: list[str],
    advice: str = "give --load another folder",
) -> Checkpoint:
    """Fall back past damaged checkpoints, adding to `notices`, and fail if all of them are."""
    damage = []
    for folder in folders:
        try:
            checkpoint = open_verified(Path(folder))
        except DamagedCheckpoint as error:
            damage.append(str(error))
        else:
            notices += [f"{problem}; falling back to {folder}" for problem in damage]
            return checkpoint
    raise UsageError(
        "\n  ".join(["no checkpoint can be loaded:", *damage])
        + f"\nRestore the files, or {advice}."
    )


def open_weights(root: Path) -> Checkpoint:
    """For a tool that runs in one process: the newest checkpoint whose weights are intact."""

    def verified(folder: Path) -> Checkpoint:
        checkpoint = Checkpoint(folder)
        checkpoint.verify(optimizer=False)
        return checkpoint

    if (root / tagged.LATEST).is_file():
        folders, notices = [str(root / tag) for tag in tagged.latest_first(root)], list[str]()
    else:
        folders, notices = candidates(root)
    if not folders:
        raise UsageError(f"--load {root} holds no checkpoint; give the folder that --save named")
    checkpoint = first_sound(folders, verified, notices)
    for notice in notices:
        logger.warning(notice)
    return checkpoint


def retire(
    root: Path,
    newest: int,
    keep: int,
    belongs: Callable[[Checkpoint], bool],
    spared: Callable[[int], bool],
) -> list[Path]:
    """Hide all but `keep` checkpoints by renaming, and return them for the caller to delete.

    Those after `newest` stay, as do the `spared` and whatever cannot be seen to belong to this run.
    """
    ours = []
    for iteration in iterations_in(root):
        with suppress(UsageError):
            if iteration < newest and belongs(checkpoint := Checkpoint(folder_of(root, iteration))):
                ours.append((iteration, checkpoint.folder))
    surplus = (folder for iteration, folder in ours[keep - 1 :] if not spared(iteration))
    return [folder.rename(storage.unfinished(folder)) for folder in surplus]


def set_aside(root: Path, iterations: Sequence[int], aside: Path, latest: int | None) -> None:
    """Move checkpoints into `aside`, which --load can then name. `latest` is the newest to stay.

    The pointer changes first and the oldest moves first. So after a kill at any moment, `root`
    resumes from `latest`, or else from the checkpoint that it resumed from before.
    """
    pointer = root / POINTER
    if iterations:
        aside.mkdir(parents=True, exist_ok=True)
        if pointer.is_file() and pointer.read_bytes().strip() != str(latest).encode():
            storage.write_file(aside / POINTER, [pointer.read_bytes()])
    if latest is None:
        pointer.unlink(missing_ok=True)
    else:
        storage.replace_file(pointer, str(latest).encode())
    for iteration in sorted(iterations):
        folder_of(root, iteration).rename(folder_of(aside, iteration))
    storage.sync_folder(root)


def _refuse_other_formats(root: Path, names: set[str], flag: str) -> None:
    """A user who points at weights in another format does not want random ones."""
    weights = (name for name in names if name != "training_args.bin")  # Trainer's own file.
    if "config.json" in names and any(name.endswith((".safetensors", ".bin")) for name in weights):
        raise UsageError(f"{flag} {root} holds a Hugging Face model; use --init-from-hf")
    tagged.refuse_deepspeeds(root, _THEN_IMPORT)
    if (root / tagged.LATEST).is_file():
        raise UsageError(f"{flag} {root} holds the checkpoints of an engine; {FROM_AN_ENGINE}")
