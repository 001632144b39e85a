"""Finds the samples of one iteration, by the same plan as training. It starts no rank."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megazero.checkpoint import series
from megazero.checkpoint.reader import Checkpoint
from megazero.config.run import RunConfig
from megazero.data.chat.dataset import PackedChats
from megazero.data.custom import CustomSamples
from megazero.data.indexed import IndexedDocuments
from megazero.data.indexer import Indexer
from megazero.data.mix import Mix, by_key
from megazero.data.mixed_samples import MixedSamples
from megazero.data.samples import Excerpt
from megazero.data.sources import Source, Sources
from megazero.errors import UsageError
from megazero.training.data_history import DataHistory, continued, continued_custom, stored_history
from megazero.training.data_loaders import open_data
from megazero.training.job import Job
from megazero.training.progress import Progress, resumed_config, stored_progress
from megazero.training.run_metadata import RunMetadata, stored_record
from megazero.training.starting import choose_start


class Sample(NamedTuple):
    sample: int  # Counted from 0 over the run.
    dataset: str
    documents: list[Excerpt]
    tokens: list[int]
    trained: list[bool] | None = None  # For each token of packed chats.


def find_samples(job: Job, iteration: int) -> tuple[Iterator[Sample], list[str]]:
    """Also gives notices."""
    config, progress, record, notices = job.config, Progress(), None, list[str]()
    sources = open_data(config, job.eod)
    start = choose_start(RunMetadata(job, sources))
    if start.folders and not start.finetune:
        record = stored_record(series.first_sound(start.folders, Checkpoint, notices))
        progress = stored_progress(record)
        config = resumed_config(config, progress)
    if iteration > (last := max(config.training.iterations, progress.iteration)):
        raise UsageError(f"--iteration {iteration} is past the run's last, which is {last}")
    if not isinstance(sources, Sources):
        numbers = _numbers(continued_custom(record, config, progress), iteration)
        assert sources.train is not None
        own = CustomSamples(sources.train, numbers.stop, config.training.seed)
        return (_custom_sample(own, number) for number in numbers), notices
    indexer = Indexer(config.data, sources)
    history = stored_history(record, config, job.eod, indexer) if record else DataHistory()
    if iteration > progress.iteration:
        history = continued(history, config, progress, sources, indexer)
    numbers = _numbers(history, iteration)
    mix = history.mix_at(numbers.start)
    keyed = _with_former(by_key(sources.train), mix, config)
    samples = MixedSamples(mix, keyed, numbers, indexer)

    def read(number: int) -> Sample:
        packed, index = samples.locate(number)
        return Sample(number, packed.documents.name, packed.excerpts(index), packed[index].tolist())

    return map(read, numbers), notices + indexer.notices


def _numbers(history: DataHistory, iteration: int) -> range:
    if (numbers := history.samples_of(iteration)) is None:
        raise UsageError(
            f"what iteration {iteration} read is not recorded: the run's settings changed under "
            "an older megazero, or it read another kind of data; give the flags and a checkpoint "
            "of that time"
        )
    return numbers


def _custom_sample(samples: CustomSamples, number: int) -> Sample:
    """Its item stands in for a document, and so does each of its chats."""
    if isinstance(packed := samples.dataset, PackedChats):
        chats = list(packed.contents(samples.locate(number)))
        excerpts = [Excerpt(chat, 0, len(own.ids)) for chat, own in chats]
        ids, trained = (
            np.concatenate(x).tolist() for x in zip(*(own for _, own in chats), strict=True)
        )
        return Sample(number, packed.name, excerpts, ids, trained)
    tokens = samples[number]["tokens"].tolist()
    item = Excerpt(samples.locate(number), 0, len(tokens))
    return Sample(number, samples.dataset.name, [item], tokens)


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
