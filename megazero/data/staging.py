"""Atomic writes of datasets and indices, whose leftovers are too large to keep."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from megazero.atomic import atomic_write


@contextmanager
def staged(path: Path) -> Iterator[BinaryIO]:
    """`atomic_write`, which then removes what killed writers of `path` have left."""
    with atomic_write(path) as file:
        yield file
    for abandoned in path.parent.glob(f"{glob.escape(path.name)}.????????.partial"):
        with suppress(OSError):  # It may be another user's.
            abandoned.unlink()
