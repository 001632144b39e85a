"""Files and folders that a kill or a power cut leaves either as they were or complete."""

import errno
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

from megazero.atomic import atomic_write
from megazero.checkpoint.manifest import SHARD, StoredFile

BLOCK_SIZE = 2**26
_UNFINISHED = ".megazero-partial"
_REPLACED = ".megazero-replaced"


def write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> StoredFile:
    """Write through to the disk, and take each block's checksum on the way."""
    size, checksums = 0, []
    with path.open("wb") as file:
        for content in pieces:
            file.write(piece := memoryview(content))
            while piece:
                if size % BLOCK_SIZE == 0:
                    checksums.append(0)
                head = piece[: BLOCK_SIZE - size % BLOCK_SIZE]
                checksums[-1] = zlib.crc32(head, checksums[-1])
                size, piece = size + len(head), piece[len(head) :]
        file.flush()
        os.fsync(file.fileno())
    return StoredFile(size, checksums)


def replace_file(path: Path, content: bytes) -> None:
    with atomic_write(path, unfinished(path)) as file:
        file.write(content)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network and FUSE file systems sync only files.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def unfinished(path: Path) -> Path:
    """A new name beside `path`, which no reader looks at and the next save clears away."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{_UNFINISHED}")


def is_unfinished(path: Path) -> bool:
    return path.name.endswith(_UNFINISHED)


def publish(staged: Path, folder: Path, aside: Path | None = None) -> None:
    """Give a complete checkpoint its name.

    One that has the name stays readable until then. It is deleted, or else moved into `aside`.
    """
    sync_folder(staged)
    if folder.exists() and aside:
        aside.mkdir(parents=True, exist_ok=True)
        folder.rename(aside / folder.name)
    elif folder.exists():
        folder.rename(_replaced(folder))
    staged.rename(folder)
    sync_folder(folder.parent)
    _end_replacement(folder)


def located(folder: Path) -> Path:
    """Where the checkpoint of this name is: aside, if a kill came between `publish`'s renames."""
    return _replaced(folder) if not folder.exists() and _replaced(folder).exists() else folder


def names_in(root: Path) -> set[str]:
    """The names in `root`. A checkpoint that `publish` was replacing has its usual name."""
    names = (path.name for path in root.iterdir()) if root.is_dir() else ()
    return {n[1:].removesuffix(_REPLACED) if n.endswith(_REPLACED) else n for n in names}


def tidy(root: Path) -> None:
    """Clear up after saves that were killed."""
    for path in root.glob(f".*{_REPLACED}"):
        _end_replacement(root / path.name[1:].removesuffix(_REPLACED))
    for path in root.glob(f".*{_UNFINISHED}"):
        remove(path)


def free_bytes(root: Path) -> int | None:
    """What `root` can take once it is tidied. None where the file system does not say."""
    usage = shutil.disk_usage(root)
    leftovers = (file for path in root.glob(f".*{_UNFINISHED}") for file in path.rglob("*"))
    return usage.free + sum(file.lstat().st_size for file in leftovers) if usage.total else None


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _replaced(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}{_REPLACED}")


def _end_replacement(folder: Path) -> None:
    old = _replaced(folder)
    if not folder.exists():
        old.rename(folder)
    elif old.exists():
        for path in old.iterdir():  # Whatever else somebody kept in the folder stays in it.
            if not SHARD.fullmatch(path.name) and not (folder / path.name).exists():
                path.rename(folder / path.name)
        remove(old.rename(unfinished(folder)))
