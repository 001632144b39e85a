"""TensorBoard's event file. Importing this module needs the tensorboard package."""

import os
import socket
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from megazero.errors import UsageError
from megazero.metrics.tracker import SAMPLES, Tracker

# Megatron plots these against the consumed samples too.
_TWINS = ("lm loss", "learning-rate", "batch-size", "loss-scale", "grad-norm", "lm loss validation")


class TensorBoard(Tracker):
    """Writes at once. SummaryWriter's queue would lose its events in a crash."""

    def __init__(self, folder: Path) -> None:
        self.label = f"--tensorboard-dir {folder}"
        name = (
            f"events.out.tfevents.{time.time_ns() / 1e9:.6f}.{socket.gethostname()}.{os.getpid()}"
        )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._records = RecordWriter((folder / name).open("wb"))
        except OSError as error:
            raise UsageError(f"cannot write {self.label}: {error.strerror}") from None
        self._add(file_version="brain.Event:2")

    def write(self, iteration: int, numbers: dict[str, float]) -> None:
        self._add_scalars(iteration, numbers)
        if SAMPLES in numbers:
            twins = {f"{name} vs samples": numbers[name] for name in _TWINS if name in numbers}
            self._add_scalars(int(numbers[SAMPLES]), twins)
        self._records.flush()

    def close(self, failed: bool) -> None:
        self._records.close()

    def _add_scalars(self, step: int, numbers: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
        self._add(step=step, summary={"value": values})

    def _add(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
