"""--metrics-file: JSON Lines, one an iteration. A number that is not finite is null."""

import fcntl
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megazero.errors import UsageError
from megazero.metrics.sinks import Iteration, Sink
from megazero.training.evaluation import Losses


class MetricsFile(Sink):
    """Making one checks the file and changes nothing. `open` follows the last refusal."""

    def __init__(self, path: Path, done: int | None) -> None:
        """Lines past iteration `done` are to go. With None, as in an evaluation, all stay."""
        self.label, self._path, self._done = f"--metrics-file {path}", path, done
        self._kept = 0  # Bytes.
        self._last: int | None = None  # The iteration of the last line that stays.
        self._drops_lines = self._is_torn = False
        with self._refusing():
            if path.is_file() or path.is_dir():
                with path.open("r+b") as file:
                    self._lock(file)
                    self._scan(file)
            elif not path.exists():  # Its nearest folder must take a file.
                tempfile.TemporaryFile(
                    dir=next(filter(Path.exists, path.absolute().parents))
                ).close()

    def open(self, backup: Path | None, notice: Callable[[str], None]) -> None:
        """If `rewind` will drop lines, the whole file is copied to `backup`."""
        with self._refusing():
            if backup and self._drops_lines:
                backup.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._path, backup)
                notice(
                    f"{self.label} had lines after iteration {self._done}, where this run starts; "
                    f"the whole file is kept as {backup}"
                )
            if self._last is not None and self._done and self._last < self._done:
                notice(
                    f"{self.label} goes from iteration {self._last} to {self._done + 1}, where "
                    "this run starts; the lines before may be another run's"
                )
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a", buffering=1)
            if self._path.is_file():
                self._lock(self._file)

    def rewind(self) -> None:
        if self._drops_lines or self._is_torn:
            self._file.truncate(self._kept)

    def step(self, iteration: Iteration) -> None:
        report = iteration.report
        line = {
            "iteration": report.iteration,
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "learning_rate": report.learning_rate,
            "consumed_samples": report.consumed_samples,
            "skipped": report.skipped,
            "step_seconds": report.seconds,
            "tokens_per_second": iteration.tokens_per_second,
            "peak_memory_bytes": report.peak_memory_bytes,
            **_keys("validation", iteration.validation),
        }
        if fingerprint := report.fingerprint:
            line |= {"fingerprint": fingerprint.whole, "layer_fingerprints": fingerprint.layers}
        optional = {"metrics": report.metrics, "layer_grad_norms": iteration.layer_grad_norms}
        self._write(line | {key: values for key, values in optional.items() if values})

    def final_evaluation(self, iteration: int, valid: Losses | None, test: Losses | None) -> None:
        name = "validation" if self._done is None else "final_validation"
        losses = _keys(name, valid) | _keys("test", test)
        earlier = self._take_back(iteration) if self._done is not None else {}
        self._write({"iteration": iteration} | earlier | losses)

    def close(self, failed: bool) -> None:
        self._file.close()

    def _write(self, line: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(_finite(line)) + "\n")

    def _take_back(self, iteration: int) -> dict[str, Any]:
        """Remove the last line and give it, if it is that iteration's. A pipe's line is gone."""
        if not self._path.is_file():
            return {}
        start, last = 0, b""
        with self._path.open("rb") as file:
            for line in file:
                start, last = start + len(last), line
        with suppress(ValueError, KeyError, TypeError):
            if (values := json.loads(last))["iteration"] == iteration:
                self._file.truncate(start)
                return values
        return {}

    def _scan(self, lines: Iterator[bytes]) -> None:
        for line in lines:
            if not line.endswith(b"\n") and b'{"iteration":'.startswith(line[:13]):
                self._is_torn = True  # By a kill, or a full disk.
                return
            try:
                iteration = json.loads(line)["iteration"]
                if iteration > (math.inf if self._done is None else self._done):
                    self._drops_lines = True
                    return
            except (ValueError, KeyError, TypeError):
                raise UsageError(
                    f"{self.label} holds something other than metrics; name another file"
                ) from None
            self._kept, self._last = self._kept + len(line), iteration

    def _lock(self, file: Any) -> None:
        """An evaluation only adds a line, so it may share the file with a run."""
        if self._done is None:
            return
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another job is writing {self.label}; name another file") from None
        except OSError:  # A file system without locks.
            pass

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot write {self.label}: {error.strerror}") from None


def _keys(name: str, losses: Losses | None) -> dict[str, Any]:
    if losses is None:
        return {}
    each = {f"{name}_losses": losses.by_dataset} if losses.by_dataset else {}
    return {f"{name}_loss": losses.overall, **each}


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
