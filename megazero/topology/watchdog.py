"""What a rank tells its watchdog."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Watchdog:
    def __init__(self) -> None:
        self.step: int | None = None  # The current iteration.
        self.termination_requested = False
        self._labels: list[str] = []

    @contextmanager
    def busy(self, label: str) -> Iterator[None]:
        """Slow work that is not a stall. `label` completes "rank 2 is ...", as in "saving"."""
        self._labels.append(label)
        try:
            yield
        finally:
            self._labels.remove(label)

    def catch_termination(self) -> None:
        """From now on SIGTERM sets `termination_requested`. Call it on the main thread."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "termination_requested", True))
