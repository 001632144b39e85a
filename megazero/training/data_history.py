"""What every iteration of a run has read. A checkpoint keeps it, and a resume adds to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megazero.config.optimization import BatchSchedule
from megazero.config.run import RunConfig
from megazero.data.indexer import Indexer
from megazero.data.mix import Mix, plan_mix
from megazero.data.sources import Sources
from megazero.errors import UsageError
from megazero.training.former_mix import reconstructed_mix
from megazero.training.progress import Progress


@dataclass(frozen=True)
class Batches:
    """The batch sizes from one iteration on."""

    iteration: int  # Those done before.
    consumed_samples: int
    schedule: BatchSchedule


@dataclass(frozen=True)
class DataHistory:
    mixes: tuple[Mix, ...] = ()
    batches: tuple[Batches, ...] = ()

    def samples_of(self, iteration: int) -> range | None:
        """None for one from before the history was kept."""
        for batches in reversed(self.batches):
            if batches.iteration < iteration:
                done, schedule = iteration - 1 - batches.iteration, batches.schedule
                first = schedule.samples_after(done, batches.consumed_samples)
                return range(first, first + schedule.size_at(first))
        return None

    def mix_at(self, sample: int) -> Mix:
        return next(mix for mix in reversed(self.mixes) if mix.first <= sample)


def samples_left(config: RunConfig, progress: Progress) -> range:
    iterations = max(0, config.training.iterations - progress.iteration)
    first = progress.consumed_samples
    return range(first, config.training.batch.samples_after(iterations, first))


def continued(
    history: DataHistory, config: RunConfig, progress: Progress, sources: Sources, indexer: Indexer
) -> DataHistory:
    """`history`, followed by what the rest of the run will read."""
    training, mixes = config.training, history.mixes
    samples = samples_left(config, progress) if progress.iteration else range(training.samples)
    previous = mixes[-1] if mixes else None
    mix = plan_mix(previous, sources.train, samples, training.seed, indexer)
    if previous:
        indexer.notices += _changes(previous, mix)
    mixes = (*(old for old in mixes if old.first < mix.first), mix)
    return DataHistory(mixes, _continued_batches(history, config, progress))


def continued_custom(
    record: dict[str, Any] | None, config: RunConfig, progress: Progress
) -> DataHistory:
    """A user's dataset and chats need no mix: the consumed samples say where they stand."""
    was_custom = record and any(map(record["config"]["data"].get, ("custom", "chats")))
    history = _parsed(record["data_history"]) if record and was_custom else DataHistory()
    return DataHistory((), _continued_batches(history, config, progress))


def _continued_batches(
    history: DataHistory, config: RunConfig, progress: Progress
) -> tuple[Batches, ...]:
    batches, schedule = history.batches, config.training.batch
    if batches and batches[-1].schedule == schedule:
        return batches
    return (*batches, Batches(progress.iteration, progress.consumed_samples, schedule))


def _changes(previous: Mix, mix: Mix) -> Iterator[str]:
    before, now = ({stream.key: stream for stream in each.streams} for each in (previous, mix))
    known = before.keys() | {stream.key for stream in previous.resting}
    if mix.streams[0].seq_length != previous.streams[0].seq_length:
        yield (
            "a new --seq-length cuts the documents into other samples, so each dataset starts a "
            "new epoch: tokens of the epoch under way will be read again"
        )
    elif mix.first != previous.first and known & now.keys():
        shuffled = ", and the new --seed shuffles the rest" if mix.seed != previous.seed else ""
        yield f"each dataset goes on from its own place in the sample order{shuffled}"
    if new := [stream.name for key, stream in now.items() if key not in known]:
        yield f"read from the start, as the contents or --split are new: {', '.join(new)}"
    if gone := [stream.name for key, stream in before.items() if key not in now]:
        yield f"no longer read, with the place kept for a return: {', '.join(gone)}"


def stored_history(
    record: dict[str, Any], config: RunConfig, eod: int | None, indexer: Indexer
) -> DataHistory:
    if "data_history" not in record:
        return _reconstructed(record, reconstructed_mix(record, config, eod, indexer.notices))
    custom = record["config"]["data"].get("custom")
    return DataHistory() if custom else _parsed(record["data_history"])


def _parsed(stored: dict[str, Any]) -> DataHistory:
    try:
        batches = (Batches(**b | {"schedule": _schedule(b["schedule"])}) for b in stored["batches"])
        return DataHistory(tuple(map(Mix.from_json, stored["mixes"])), tuple(batches))
    except TypeError as error:
        raise UsageError(
            f"the checkpoint's sample order is of a newer kind ({error}); upgrade megazero"
        ) from None


def _schedule(stored: dict[str, Any]) -> BatchSchedule:
    return BatchSchedule(tuple(map(tuple, stored["steps"])), stored.get("epoch"))


def _reconstructed(record: dict[str, Any], mix: Mix | None) -> DataHistory:
    if mix is None:
        return DataHistory()
    progress, schedule = record["progress"], _schedule(record["config"]["training"]["batch"])
    if mix.first or schedule.samples_after(progress["iteration"]) != progress["consumed_samples"]:
        return DataHistory((mix,))  # Its batch size has changed, and when is not known.
    return DataHistory((mix,), (Batches(0, 0, schedule),))
