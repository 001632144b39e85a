"""An engine's folder of checkpoints, under DeepSpeed's names: tags, and the file `latest`."""

from collections.abc import Mapping
from pathlib import Path

from megazero.checkpoint import storage
from megazero.checkpoint.manifest import MANIFEST
from megazero.checkpoint.reader import Checkpoint
from megazero.errors import UsageError
from megazero.log import logger

LATEST = "latest"


def check_tag(tag: str) -> None:
    if tag in ("", LATEST) or tag.startswith(".") or Path(tag).name != tag:
        raise UsageError(f"the tag {tag!r} must be a folder's plain name, other than {LATEST}")


def latest_first(root: Path) -> list[str]:
    """The tag that `latest` names, and then those that were saved before it, the newest first."""
    manifests = {name: storage.located(root / name) / MANIFEST for name in storage.names_in(root)}
    times = {
        name: path.stat().st_mtime_ns
        for name, path in manifests.items()
        if not name.startswith(".") and path.is_file()
    }
    if not (root / LATEST).is_file():
        if times or (root / MANIFEST).is_file():
            raise UsageError(
                f"{root} has no file {LATEST}; pass the folder that was saved to, and a tag"
                + (f" such as {max(times, key=times.__getitem__)!r}" if times else "")
            )
        refuse_deepspeeds(root)
        return []
    latest = (root / LATEST).read_text().strip()
    check_tag(latest)
    if latest not in times:
        refuse_deepspeeds(root / latest)
    written = (root / LATEST).stat().st_mtime_ns
    older = [name for name, time in times.items() if name != latest and time <= written]
    return [latest, *sorted(older, key=times.__getitem__, reverse=True)]


def refuse_deepspeeds(
    folder: Path, then: str = "load the weights into the model before the engine is made"
) -> None:
    """`folder` may be a checkpoint, or hold some."""
    files = (path for glob in ("", "*/") for path in folder.glob(f"{glob}*model_states.pt"))
    if found := next(files, None):
        raise UsageError(
            f"{found.parent} is a checkpoint of DeepSpeed's, which megazero does not read. With "
            f"DeepSpeed installed, convert it with the zero_to_fp32.py beside it, and {then}"
        )


def from_engine(checkpoint: Checkpoint) -> bool:
    return isinstance(checkpoint.metadata, dict) and "engine" in checkpoint.metadata


def note_unlisted_names(checkpoint: Checkpoint) -> None:
    if "state_dict" not in checkpoint.metadata:
        logger.warning(
            f"{checkpoint.folder} does not say which parameters are tied or frozen, so all are "
            "written, each under its first name only"
        )


def state_dict_names(checkpoint: Checkpoint) -> Mapping[str, str]:
    """The tensors of the module's state dict, each with the name that it is stored under."""
    # Before the names were listed, only the module's own tensors had none with a "#".
    unlisted = {name: name for name in checkpoint.tensors if "#" not in name}
    names: Mapping[str, str] = checkpoint.metadata.get("state_dict", unlisted)
    return {name: stored for name, stored in names.items() if stored in checkpoint.tensors}
