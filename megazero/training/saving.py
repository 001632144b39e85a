"""When a run saves, and what becomes of its older checkpoints."""

import threading
from collections.abc import Callable
from pathlib import Path

from megazero.checkpoint import series, storage
from megazero.checkpoint.errors import together
from megazero.checkpoint.reader import Checkpoint
from megazero.checkpoint.writer import Contents, Save
from megazero.errors import UsageError
from megazero.training.resuming import Start
from megazero.training.run_metadata import RunMetadata, from_pretraining


class Saver:
    """Every method is collective, and does nothing without --save."""

    def __init__(self, record: RunMetadata, start: Start, notice: Callable[[str], None]) -> None:
        self._record, self._trainer, self._notice = record, start.trainer, notice
        self._wishes = start.trainer.config.checkpoint
        self._first = start.trainer.topology.world.rank == 0
        self._pending: Save | None = None
        self._deleting: threading.Thread | None = None
        self._saved: int | None = None  # The newest iteration that is saved, or on its way.
        if self._wishes.save is None:
            return
        self._root = Path(self._wishes.save)
        here = start.resumed_from and start.resumed_from.resolve().parent == self._root.resolve()
        topology = self._trainer.topology
        found = together(topology, f"preparing {self._root}", self._prepare)
        here, found = topology.world.broadcast_object([bool(here), found])
        if here:
            self._saved = self._trainer.progress.iteration
        if found and found[0] != self._saved:
            notice(
                f"--save {self._root} already holds checkpoints, up to iteration {found[0]}, which "
                "this run does not continue: it will replace those of the iterations that it saves"
            )

    @property
    def writing(self) -> bool:
        """Whether this rank is still writing in the background. Not collective."""
        return self._pending is not None and self._pending.writing

    def after_step(self, any_writing: bool) -> None:
        if not any_writing:
            self._commit()
        interval = self._wishes.save_interval
        if interval and self._trainer.progress.iteration % interval == 0:
            self.save(background=self._wishes.async_save)

    def save(self, *, background: bool = False) -> None:
        """Save the present iteration, unless that has been done."""
        self._commit()
        trainer, iteration = self._trainer, self._trainer.progress.iteration
        if self._wishes.save is None or iteration == self._saved:
            return
        contents = Contents(trainer.engine.state)
        if self._first:
            contents = Contents(
                contents.state, self._record.metadata(trainer), files=self._record.files()
            )
        folder, pointer = series.folder_of(self._root, iteration), (series.POINTER, str(iteration))
        self._pending = Save(contents, folder, pointer, background=background)
        self._saved = iteration
        if not background:
            self._commit()

    def finish(self) -> None:
        """Complete whatever is under way."""
        self._commit()
        if self._deleting is not None:
            with self._trainer.topology.watchdog.busy("deleting old checkpoints"):
                self._deleting.join()

    def _prepare(self) -> list[int]:
        """Find out now, and not hours later, whether saving will work."""
        if not self._first:
            return []
        self._record.files()
        try:
            if megatrons := series.find_megatrons(self._root):
                raise UsageError(
                    f"--save {self._root} holds a checkpoint of Megatron-LM ({megatrons}), whose "
                    "names this run would take; save to another folder"
                )
            self._root.mkdir(parents=True, exist_ok=True)
            storage.write_file(storage.unfinished(self._root / "trial"), [])
            storage.tidy(self._root)
        except OSError as error:
            raise UsageError(f"cannot write to --save {self._root}: {error.strerror}") from None
        return series.iterations_in(self._root)

    def _commit(self) -> None:
        save, self._pending = self._pending, None
        if save is None:
            return
        save.finish()
        self._notice(f"saved iteration {self._saved} to {save.folder}")
        if self._wishes.keep:
            together(self._trainer.topology, f"pruning {self._root}", self._prune)

    def _prune(self) -> None:
        if not self._first:
            return
        assert self._saved is not None and self._wishes.keep
        retired = series.retire(self._root, self._saved, self._wishes.keep, self._is_ours)
        # Deleting terabytes takes a while, and nothing depends on it.
        self._deleting = threading.Thread(target=lambda: list(map(storage.remove, retired)))
        self._deleting.start()

    def _is_ours(self, checkpoint: Checkpoint) -> bool:
        run_id = self._trainer.progress.run_id
        return from_pretraining(checkpoint) and checkpoint.metadata["progress"]["run_id"] == run_id
