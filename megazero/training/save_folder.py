"""Takes --save over for a run, without losing what it holds."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megazero.checkpoint import series, storage
from megazero.checkpoint.errors import on_first_rank
from megazero.checkpoint.lock import FolderLock
from megazero.checkpoint.reader import Checkpoint
from megazero.config.run import RunConfig
from megazero.config.units import in_units
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.training.resuming import Run
from megazero.training.run_metadata import run_id_of
from megazero.training.starting import lies_in

_ASIDE = "set-aside"
_TRIAL_BYTES = 2**20


@contextmanager
def locked(save: str | None, topology: Topology) -> Iterator[list[str]]:
    """Collective. Keeps other jobs out of --save. Gives notices."""
    if save is None:
        yield []
        return
    lock, refused = FolderLock(Path(save)), False
    try:
        yield on_first_rank(topology, f"locking {save}", lock.acquire)
    except UsageError:
        refused = True
        raise
    finally:
        lock.release(refused=refused)


class SaveFolder:
    """Making one checks the folder and changes nothing. `take_over` follows the last refusal.

    Both are collective, and rank 0 does the work.
    """

    def __init__(self, run: Run, root: Path) -> None:
        self.root, self._run = root, run
        trainer = run.trainer
        self._topology = trainer.topology
        self._inside = run.source is not None and lies_in(run.source, root)
        optimizer = trainer.config.optimizer
        copies = 1 + optimizer.state_copies(optimizer.kind == "muon")
        self._size = 4 * trainer.parameter_count() * copies
        found = on_first_rank(self._topology, f"checking {root}", self._check)
        self._inside, held, self.displaced, aside, self._notices = found
        self.aside = root / _ASIDE / aside
        # The iteration that the run goes on from, if its checkpoint is here.
        self.resumed = trainer.progress.iteration if self._inside and run.resumed else None
        self.staying = set(held) - set(self.displaced)

    def take_over(self) -> list[str]:
        """Set aside the checkpoints that the run would otherwise bury. Returns notices."""

        def move() -> None:
            storage.tidy(self.root)
            if not self._inside or self._run.resumed:
                series.set_aside(self.root, self.displaced, self.aside, self.resumed)

        on_first_rank(self._topology, f"preparing {self.root}", move)
        if not self.displaced:
            return self._notices
        newest = self.displaced[0]
        if self.resumed is None:
            what = f"another run, or an earlier start of this one, up to iteration {newest}"
        else:
            what = f"checkpoints after iteration {self.resumed}, up to {newest}"
        back, metrics = f"--load {self.aside}", self._run.trainer.config.logging.metrics_file
        if metrics and (copy := self.aside / Path(metrics).name).is_file():
            back += f" --metrics-file {copy}"
        moved = (
            f"--save {self.root} held {what}, now moved to {self.aside}; to get back to that, "
            f"stop this job and start it with {back}; otherwise delete that folder"
        )
        return [*self._notices, moved]

    def _check(self) -> tuple[bool, list[int], list[int], str, list[str]]:
        """Find out now, and not hours later, whether saving will work."""
        root, run = self.root, self._run
        run.metadata.files()
        try:
            if megatrons := series.find_megatrons(root):
                raise UsageError(
                    f"--save {root} holds a checkpoint of Megatron-LM ({megatrons}), whose "
                    "names this run would take; save to another folder"
                )
            done = run.trainer.progress.iteration >= run.trainer.config.training.iterations
            notices = [] if done and self._inside else self._check_room()
        except OSError as error:
            raise UsageError(f"cannot write to --save {root}: {error.strerror}") from None
        held = series.iterations_in(root)
        displaced = [iteration for iteration in held if self._is_displaced(iteration)]
        return self._inside, held, displaced, unused_name(root / _ASIDE, ""), notices

    def _check_room(self) -> list[str]:
        free, trial = storage.free_bytes(self.root), storage.unfinished(self.root / "trial")
        if free is not None and free < self._size:
            raise UsageError(
                f"--save {self.root} has {in_units(free)} free, and a checkpoint takes "
                f"{in_units(self._size)}; make room, or save to another disk"
            )
        try:  # A quota shows only in a write.
            storage.write_file(trial, [bytes(min(self._size // 4, _TRIAL_BYTES))])
        finally:
            storage.remove(trial)
        count = _most_checkpoints(self._run.trainer.config, self._run.trainer.progress.iteration)
        if free is None or count * self._size <= free:
            return []
        return [
            f"--save {self.root} has room for {free // self._size} checkpoints of "
            f"{in_units(self._size)}, and this run may need {count}; make room, or keep fewer"
        ]

    def _is_displaced(self, iteration: int) -> bool:
        """A fine-tune leaves its base in place, and so does a resume of that fine-tune."""
        progress = self._run.trainer.progress
        if not self._inside:
            return True
        if not self._run.resumed or iteration <= progress.iteration:
            return False
        try:
            return run_id_of(Checkpoint(series.folder_of(self.root, iteration))) == progress.run_id
        except UsageError:
            return True


def unused_name(folder: Path, prefix: str) -> str:
    """The prefix and the present time, for something new in `folder`."""
    stamp = prefix + time.strftime("%Y%m%d-%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not (folder / name).exists())


def _most_checkpoints(config: RunConfig, done: int) -> int:
    """That the rest of the run holds at one time."""
    checkpointing, last = config.checkpoint, config.training.iterations

    def multiples(interval: int | None) -> int:
        return (last - 1) // interval - done // interval if interval else 0

    saves = 1 + multiples(checkpointing.save_interval)
    if not checkpointing.keep:
        return saves
    return min(saves, checkpointing.keep + 1 + multiples(checkpointing.retain_interval))
