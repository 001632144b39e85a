"""A model's files, from a folder or the Hugging Face Hub.

The first download of a model pins its revision for the rest of the process. A node's ranks take
turns under a lock, so the first asks the Hub and the others find its answer.
"""

import fcntl
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from megazero.config.environment import node_folder
from megazero.errors import UsageError

_FRESH_SECONDS = 60  # For how long a node takes an answer about the newest revision as true.


@dataclass(frozen=True)
class Pin:
    revision: str
    copies: Mapping[str, Path] = field(default_factory=dict)  # Its files that a checkpoint holds.


# By model name. A job carries these to its ranks, and a checkpoint to a resumed run.
pins: dict[str, Pin] = {}


def locate(name_or_dir: str | PathLike[str], filename: str) -> Path:
    """A file of a model in a local folder, or on the hub, from which it is downloaded."""
    name, folder = str(name_or_dir), Path(name_or_dir)
    if folder.is_dir():
        if not (folder / filename).is_file():
            raise UsageError(f"the model folder {name} has no {filename}")
        return folder / filename
    if folder.exists():
        raise UsageError(f"{name} is a file; give the model's folder, or its name on the hub")

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    def download(revision: str | None) -> Path:
        cached = revision and try_to_load_from_cache(name, filename, revision=revision)
        if cached is not None and not isinstance(cached, str):  # The Hub has said so before.
            raise errors.EntryNotFoundError(filename)
        path = Path(cached or hf_hub_download(name, filename, revision=revision))
        return path.parents[filename.count("/")]

    try:
        return _folder_with(name, filename, download) / filename
    except errors.HFValidationError:
        problem = "is neither a folder nor a name of the form owner/model"
    except errors.GatedRepoError:
        problem = "is gated: accept its licence on the Hugging Face hub, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = "is neither a folder nor a model on the Hugging Face hub (or set HF_TOKEN)"
    except errors.LocalEntryNotFoundError:
        problem = (
            f"is not a folder, its {filename} is not cached, and the Hugging Face hub does not "
            "serve it now; check the name and the network, or give a local folder"
        )
    except errors.EntryNotFoundError:
        problem = f"has no {filename} on the Hugging Face hub"
    except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
        problem = f"did not download ({filename}: {str(error).partition(chr(10))[0]})"
    raise UsageError(f"the model {name} {problem}")


def download_files(name: str, filenames: Sequence[str]) -> Path:
    """A folder with those of the files that the model has. Raises the hub's own errors."""
    from huggingface_hub import snapshot_download  # Slow to import, and seldom needed.

    def download(revision: str | None) -> Path:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(filenames)))

    return _folder_with(name, filenames[0], download)


def _folder_with(name: str, filename: str, download: Callable[[str | None], Path]) -> Path:
    """`download` takes a revision, or None for the newest, and gives its folder in the cache."""
    pin = pins.get(name)
    if pin and filename in pin.copies:
        return pin.copies[filename].parent
    revision = pin.revision if pin else None
    with _node_lock(name):
        folder = _recall(name, filename, revision)
        if folder is None:
            folder = download(revision)
            for answered in {revision, folder.name}:
                with suppress(OSError):
                    _note(name, filename, answered).write_text(str(folder))
    pins.setdefault(name, Pin(folder.name))  # The cache names a folder by its revision.
    return folder


def _recall(name: str, filename: str, revision: str | None) -> Path | None:
    note = _note(name, filename, revision)
    try:
        folder, age = Path(note.read_text()), time.time() - note.stat().st_mtime
    except OSError:
        return None
    current = revision is not None or age < _FRESH_SECONDS
    return folder if current and folder.name and (folder / filename).is_file() else None


def _note(*about: str | None) -> Path:
    from huggingface_hub import constants

    key = repr((constants.ENDPOINT, constants.HF_HUB_CACHE, *about))
    return node_folder() / "hub" / hashlib.sha256(key.encode()).hexdigest()[:32]


@contextmanager
def _node_lock(name: str) -> Iterator[None]:
    """Where it cannot be had, each rank asks for itself."""
    path, file = _note(name), None
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
        fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if file:
            file.close()
