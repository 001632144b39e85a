"""When a run saves, and what becomes of its older checkpoints.

A checkpoint is known to be good once a later step has had a finite loss and gradient. Older ones
are pruned only then, so a run whose numbers go bad keeps its last good checkpoint.
"""

import threading
from collections.abc import Callable

from megazero.checkpoint import series, storage
from megazero.checkpoint.errors import on_first_rank
from megazero.checkpoint.writer import Contents, Save
from megazero.training.buffers import gather_buffers
from megazero.training.resuming import Run
from megazero.training.run_metadata import run_id_of
from megazero.training.save_folder import SaveFolder
from megazero.training.trainer import StepReport


class Saver:
    """Every method is collective, and does nothing without a `folder`."""

    def __init__(self, run: Run, folder: SaveFolder | None, notice: Callable[[str], None]) -> None:
        self._run, self._folder, self._notice = run, folder, notice
        self._trainer, self._config = run.trainer, run.trainer.config.checkpoint
        self._first = run.trainer.topology.world.rank == 0
        self._pending: Save | None = None
        self._deleting: list[threading.Thread] = []
        self._saved = folder.resumed if folder else None  # The newest: complete, or on its way.
        self._unproven: int | None = None  # The newest complete one, until it is known to be good.
        self._last_good_step = 0
        for text in folder.take_over() if folder else ():
            notice(text)

    @property
    def writing(self) -> bool:
        """Whether this rank is still writing in the background. Not collective."""
        return self._pending is not None and self._pending.writing

    def after_step(self, report: StepReport) -> None:
        if not report.skipped:
            self._last_good_step = report.iteration
        if not report.signals.writing:
            self._commit()
        interval = self._config.save_interval
        if interval and report.iteration % interval == 0:
            self.save(background=self._config.async_save)

    def save(self, *, background: bool = False) -> None:
        """Save the present iteration, unless that has been done."""
        self._commit()
        run, folder, iteration = self._run, self._folder, self._trainer.progress.iteration
        if folder is None or iteration == self._saved:
            return
        state = run.trainer.engine.state
        frozen = (spec.name for unit in state.units if not unit.trainable for spec in unit.specs)
        contents = Contents(
            state, leave_out={*frozen} if run.trainer.config.model.lora_rank else ()
        )
        buffers = gather_buffers(run.trainer.engine.buffers(), run.trainer.topology)
        if self._first:
            metadata = run.metadata.metadata(run.trainer, run.loaders.history, run.start.origin)
            contents = Contents(state, metadata, buffers, run.metadata.files(), contents.leave_out)
        self._pending = Save(
            contents,
            series.folder_of(folder.root, iteration),
            (series.POINTER, str(iteration)),
            background=background,
            aside=folder.aside,
        )
        self._saved = iteration
        if not background:
            self._commit()

    def finish(self, is_good: Callable[[], bool] = lambda: False) -> None:
        """Complete what is under way. No step follows, so `is_good` judges the present weights."""
        self._commit()
        if self._unproven is not None and not self._trainer.progress.bad_steps and is_good():
            self._prune()
        with self._trainer.topology.watchdog.busy("deleting old checkpoints"):
            for thread in self._deleting:
                thread.join()

    def _commit(self) -> None:
        save, self._pending = self._pending, None
        if save is not None:
            assert self._folder is not None
            save.finish()
            if self._saved in self._folder.staying:
                self._notice(
                    f"the {save.folder.name} of another run is now in {self._folder.aside}"
                )
            self._notice(f"saved iteration {self._saved} to {save.folder}")
            self._unproven = self._saved if self._config.keep else None
        if self._unproven is not None and self._last_good_step > self._unproven:
            self._prune()

    def _prune(self) -> None:
        folder, newest, keep = self._folder, self._unproven, self._config.keep
        assert folder is not None and newest is not None and keep
        self._unproven, run_id = None, self._trainer.progress.run_id

        def retire() -> None:
            retired = series.retire(
                folder.root, newest, keep, lambda old: run_id_of(old) == run_id, self._is_spared
            )
            # Deleting terabytes takes a while, and nothing depends on it.
            thread = threading.Thread(target=lambda: list(map(storage.remove, retired)))
            self._deleting = [*filter(threading.Thread.is_alive, self._deleting), thread]
            thread.start()

        on_first_rank(self._trainer.topology, f"pruning {folder.root}", retire)

    def _is_spared(self, iteration: int) -> bool:
        """The checkpoint that the command names, and the multiples of --save-retain-interval."""
        origin, interval = self._run.start.origin or {}, self._config.retain_interval
        named = origin.get("run_id"), origin.get("iteration")
        return named == (self._trainer.progress.run_id, iteration) or (
            interval is not None and iteration % interval == 0
        )
