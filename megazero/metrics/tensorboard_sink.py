"""TensorBoard's event file. Importing this module needs the tensorboard package."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from megazero.errors import UsageError
from megazero.metrics.tracker import SAMPLES, Tracker

# Megatron plots these against the consumed samples too.
_VS_SAMPLES = (
    "lm loss",
    "learning-rate",
    "batch-size",
    "loss-scale",
    "grad-norm",
    "lm loss validation",
)


class TensorBoard(Tracker):
    def __init__(self, folder: Path) -> None:
        self.label = f"--tensorboard-dir {folder}"
        try:
            with _os_errors():
                # Absolute, because the writer opens its file again for each event.
                self._writer = SummaryWriter(str(folder.absolute()), max_queue=1000)
        except OSError as error:
            raise UsageError(f"cannot write {self.label}: {error.strerror}") from None

    def write(self, iteration: int, numbers: dict[str, float]) -> None:
        with _os_errors():
            for name, value in numbers.items():
                self._writer.add_scalar(name, value, iteration)
                if name in _VS_SAMPLES and SAMPLES in numbers:
                    self._writer.add_scalar(f"{name} vs samples", value, int(numbers[SAMPLES]))
            self._writer.flush()  # A crash would lose what is still in the writer's queue.

    def close(self, failed: bool) -> None:
        with _os_errors():
            self._writer.close()


@contextmanager
def _os_errors() -> Iterator[None]:
    """If TensorFlow is installed, TensorBoard writes through it, and a full disk is its OpError."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(None, str(error)) from error
