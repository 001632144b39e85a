"""Finds the samples of one iteration, by the same plan as training. It starts no rank."""

from collections.abc import Iterator
from typing import NamedTuple

from megazero.checkpoint import series
from megazero.checkpoint.reader import Checkpoint
from megazero.config.run import RunConfig
from megazero.data.indexed import IndexedDocuments
from megazero.data.indexer import Indexer
from megazero.data.mix import Mix, by_key
from megazero.data.mixed_samples import MixedSamples
from megazero.data.samples import Excerpt
from megazero.data.sources import Source, open_sources
from megazero.errors import UsageError
from megazero.training.data_history import DataHistory, continued, stored_history
from megazero.training.job import Job
from megazero.training.progress import Progress, resumed_config, stored_progress
from megazero.training.run_metadata import RunMetadata, stored_record
from megazero.training.starting import choose_start


class Sample(NamedTuple):
    sample: int  # Counted from 0 over the run.
    dataset: str
    documents: list[Excerpt]
    tokens: list[int]


def find_samples(job: Job, iteration: int) -> tuple[Iterator[Sample], list[str]]:
    """Also gives notices."""
    config, progress, history = job.config, Progress(), DataHistory()
    sources = open_sources(config.data, config.model.vocab_size, job.eod)
    indexer, start = Indexer(config.data, sources), choose_start(RunMetadata(job, sources))
    if start.folders and not start.finetune:
        record = stored_record(series.first_sound(start.folders, Checkpoint, indexer.notices))
        progress, history = (
            stored_progress(record),
            stored_history(record, config, job.eod, indexer),
        )
        config = resumed_config(config, progress)
    if iteration > progress.iteration:
        if iteration > (last := max(config.training.iterations, progress.iteration)):
            raise UsageError(f"--iteration {iteration} is past the run's last, which is {last}")
        history = continued(history, config, progress, sources, indexer)
    numbers = history.samples_of(iteration)
    if numbers is None:
        raise UsageError(
            f"what iteration {iteration} read is not recorded: the run's settings changed under "
            "an older megazero; give the flags and a checkpoint of that time"
        )
    mix = history.mix_at(numbers.start)
    keyed = _with_former(by_key(sources.train), mix, config)
    samples = MixedSamples(mix, keyed, numbers, indexer)

    def read(number: int) -> Sample:
        packed, index = samples.locate(number)
        return Sample(number, packed.documents.name, packed.excerpts(index), packed[index].tolist())

    return map(read, numbers), indexer.notices


def _with_former(present: dict[str, Source], mix: Mix, config: RunConfig) -> dict[str, Source]:
    """An earlier mix may have datasets that the flags no longer name."""
    sources = dict(present)
    for stream in mix.drawing:
        if stream.key not in sources:
            documents = IndexedDocuments(stream.name, config.model.vocab_size)
            if not stream.is_of(documents):
                raise UsageError(f"{stream.name} has changed since the run read it")
            sources[stream.key] = Source(documents, range(*stream.part), None)
    return sources
