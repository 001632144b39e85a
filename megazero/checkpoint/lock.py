"""One job at a time saves to a folder. The system frees the lock of a job that dies."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from megazero.errors import UsageError

_NAME = ".megazero-lock"


class FolderLock:
    def __init__(self, root: Path) -> None:
        self._root, self._path = root, root / _NAME
        self._file: TextIO | None = None
        self._new: list[Path] = []  # The paths that `acquire` created, the innermost first.

    def acquire(self) -> list[str]:
        """Returns notices."""
        try:
            self._new = [path for path in (self._path, *self._path.parents) if not path.exists()]
            while self._file is None:
                self._root.mkdir(parents=True, exist_ok=True)
                file = self._path.open("a")  # NFS locks only files that are open for writing.
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    file.close()
                    raise UsageError(
                        f"another job is saving to --save {self._root}; stop that one first, or "
                        "save to another folder"
                    ) from None
                except OSError as error:
                    self._file = file
                    return [
                        f"--save {self._root} cannot be locked ({error.strerror}), so nothing "
                        "stops a second job from saving there"
                    ]
                if self._is_named(file):
                    self._file = file
                else:
                    file.close()
        except OSError as error:
            raise UsageError(f"cannot write to --save {self._root}: {error.strerror}") from None
        return []

    def release(self, *, refused: bool) -> None:
        """A job that was `refused` restores the folder, and keeps a dead job's lock file."""
        if self._file is None:
            return
        with suppress(OSError):
            if not refused or self._path in self._new:
                self._path.unlink()
        self._file.close()
        with suppress(OSError):
            for folder in self._new[1:] if refused else ():
                folder.rmdir()

    def _is_named(self, file: TextIO) -> bool:
        """A job that ended between our opening and locking has deleted the file that we hold."""
        try:
            return os.path.samestat(os.fstat(file.fileno()), self._path.stat())
        except FileNotFoundError:
            return False
