"""Atomic file replacement: write a temporary file, fsync it, and rename it. Loads without torch."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, temporary: Path | None = None) -> Iterator[BinaryIO]:
    """A file that replaces `path` if the block succeeds, and is removed if it fails.

    Only a kill leaves the `temporary` file behind. By default it is `path`.XXXXXXXX.partial, so
    that writers can race for one path.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary or path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
