"""The times of implementations that have passed their check, kept between runs.

Each is a file of its own, renamed into place when whole. So there is no lock to be left behind,
and neither a race nor a kill can cost more than a repeated measurement.
"""

import hashlib
import os
from pathlib import Path

import torch

from megazero.atomic import atomic_write
from megazero.kernels.selection.workload import Workload

# A time holds only for the code that was timed and the code that timed it. Both are in here.
SOURCES = Path(__file__).parents[1]


class Timings:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self.folder = Path(home, "megazero", "kernels")
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        setting = workload, card, torch.__version__
        self._hash = hashlib.sha256(repr(setting).encode())
        for source in sorted(SOURCES.rglob("*.py")):
            self._hash.update(source.read_bytes())

    def _file(self, key: tuple[str, ...]) -> Path:
        digest = self._hash.copy()
        digest.update(repr(key).encode())
        return self.folder / digest.hexdigest()[:32]

    def get(self, *key: str) -> float | None:
        try:
            seconds = float(self._file(key).read_text())
        except (OSError, ValueError):
            return None
        return seconds if seconds > 0 else None

    def put(self, seconds: float, *key: str) -> None:
        if self.get(*key) == seconds:  # Or every rank would rewrite every file at each start.
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(self._file(key)) as file:
            file.write(repr(seconds).encode())
