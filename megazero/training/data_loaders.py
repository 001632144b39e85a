"""A run's samples, as this rank's micro-batches."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from megazero.config.run import RunConfig
from megazero.data import held_out
from megazero.data.chat.dataset import ChatFiles, ChatSources
from megazero.data.chat.template import run_tokenizer
from megazero.data.custom import (
    CustomDataset,
    CustomSamples,
    CustomSources,
    DatasetContext,
    ReadySamples,
    open_custom,
)
from megazero.data.indexer import Indexer
from megazero.data.loader import Prefetcher, load_step, own_places
from megazero.data.mix import by_key
from megazero.data.mixed_samples import DatasetUse, MixedSamples
from megazero.data.samples import Samples
from megazero.data.sources import Source, Sources, open_sources
from megazero.data.tokenizers import load_tokenizer
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.pipeline.batch import OWN_KEYS, MicroBatch
from megazero.training.chat_notices import describe_chats
from megazero.training.data_history import (
    DataHistory,
    continued,
    continued_custom,
    samples_left,
    stored_history,
)
from megazero.training.progress import Progress

AnySources = Sources | CustomSources | ChatSources

_HEAVY_EPOCHS = 4  # Beyond this, repeated data is worth much less (Muennighoff et al., 2023).


class HeldOut(NamedTuple):
    """The samples that one loss is taken over."""

    name: str | None  # Its dataset. None for a blend.
    samples: Samples | CustomSamples
    size: int | None  # How many an evaluation reads. None: all.


def open_data(config: RunConfig, eod: int | None) -> AnySources:
    if config.data.chats:
        return _open_chats(config)
    if config.plugins.dataset is None:
        return open_sources(config.data, config.model.vocab_size, eod)
    make, tokenizer = config.plugins.dataset.load(), load_tokenizer(config.tokenizer)
    about = config.data.seq_length, config.model.vocab_size, config.training.seed, tokenizer
    train, valid, test = (DatasetContext(split, *about) for split in ("train", "valid", "test"))
    trains = not config.training.skip_train
    sources = CustomSources(
        open_custom(make, train) if trains else None,
        open_custom(make, valid),
        open_custom(make, test),
    )
    if trains and sources.train is None:
        raise UsageError(f'{config.plugins.dataset} gave no samples for the split "train"')
    return sources


def _open_chats(config: RunConfig) -> ChatSources:
    files = ChatFiles(config.data, config.tokenizer, trains=not config.training.skip_train)
    sources = files.packed(config.data)
    if sources.train and config.training.batch.epoch not in (None, len(sources.train)):
        raise UsageError(f"{sources.train.name} has changed while the run started; start it again")
    return sources


def _cut_keys(dataset: CustomDataset) -> list[str]:
    """A value of a fixed shape that happens to be as long as every item would be cut too."""
    if not (keys := sorted(dataset.per_token.difference(OWN_KEYS))):
        return []
    return [
        f"--context-parallel-size cuts the dataset's {', '.join(keys)} by tokens; give a value "
        "that belongs to the whole sample a first dimension of 1"
    ]


def open_everywhere(config: RunConfig, topology: Topology, eod: int | None) -> AnySources:
    """Collective."""
    with topology.watchdog.busy("opening the datasets"):
        sources = open_data(config, eod)
    fingerprints = topology.world.all_gather_object(sources.fingerprint)
    if odd := [rank for rank, theirs in enumerate(fingerprints) if theirs != fingerprints[0]]:
        raise UsageError(
            f"the data that {topology.grid.describe(odd[0])} reads differs from rank 0's; "
            "give every machine the same copy"
        )
    return sources


class DataLoaders:
    """What the run reads from `progress` on. `record` is that of the checkpoint that it resumes."""

    def __init__(
        self,
        config: RunConfig,
        topology: Topology,
        eod: int | None,
        sources: AnySources,
        progress: Progress,
        record: dict[str, Any] | None = None,
    ) -> None:
        self._config, self._topology, self._eod = config, topology, eod
        training = config.training
        self.evaluation_size = training.eval_iterations * training.batch.final_size
        self.history = DataHistory()
        self.train: MixedSamples | CustomSamples | None = None
        self.uses: list[DatasetUse] = []
        self._notices: list[str] = []
        if not isinstance(sources, Sources):
            self._open_ready(sources, progress, record)
            return
        self._indexer = indexer = Indexer(config.data, sources)
        self._notices = indexer.notices
        with topology.watchdog.busy("building the sample index"):
            if training.skip_train:
                self.valid = self._whole("validation", sources.valid)
                self.test = self._whole("test", sources.test)
                return
            if record:
                self.history = stored_history(record, config, eod, indexer)
            self.history = continued(self.history, config, progress, sources, indexer)
            left = samples_left(config, progress)
            self.train = MixedSamples(self.history.mixes[-1], by_key(sources.train), left, indexer)
            self.uses = self.train.uses
            self.valid = self._validation(sources.valid, progress)
            self.test = self._blended("test", sources.test, self.evaluation_size)

    @property
    def notices(self) -> list[str]:
        uses = [] if self._config.data.mock or self._config.data.chats else self.uses
        repeated = [
            f"{use.name} will have been read {use.epochs:,.1f} times by the end of the run, and "
            f"more than {_HEAVY_EPOCHS} epochs risk overfitting; give it less weight, or add data"
            for use in uses
            if use.epochs > _HEAVY_EPOCHS
        ]
        return list(dict.fromkeys([*self._notices, *repeated]))

    def training(self, progress: Progress) -> Prefetcher:
        """The remaining iterations' batches. Those to be skipped are empty: nothing is read."""
        training, samples = self._config.training, self.train
        assert samples is not None

        def steps(done: int, first: int) -> Iterator[list[MicroBatch]]:
            for iteration in range(done + 1, training.iterations + 1):
                count = training.batch.size_at(first)
                yield [] if training.skips(iteration) else self._load(samples, first, count)
                first += count

        return self._prefetch(steps(progress.iteration, progress.consumed_samples))

    def evaluation(self, data: HeldOut, first: int) -> Prefetcher:
        """One evaluation's batches. It ends early, each sample counted once, if the samples do."""
        size, samples = self._config.training.batch.final_size, data.samples
        first = 0 if data.size is None else first % len(samples)
        starts = range(first, min(first + (data.size or len(samples)), len(samples)), size)
        return self._prefetch(self._load(samples, start, size, pad=True) for start in starts)

    def _open_ready(
        self,
        sources: CustomSources | ChatSources,
        progress: Progress,
        record: dict[str, Any] | None,
    ) -> None:
        config, training, size = self._config, self._config.training, self.evaluation_size

        def held_out(datasets: Sequence[ReadySamples], whole: bool) -> list[HeldOut]:
            sets = []
            for dataset in datasets if whole or size else ():
                name = dataset.name if whole or len(datasets) > 1 else None
                if whole or len(dataset) <= size:
                    sets.append(HeldOut(name, CustomSamples(dataset, len(dataset)), None))
                else:
                    endless = CustomSamples(dataset, sys.maxsize, training.seed)
                    sets.append(HeldOut(name, endless, size))
            return sets

        valid: Sequence[ReadySamples]
        test: Sequence[ReadySamples]
        if isinstance(sources, ChatSources):
            valid, test = sources.valid, sources.test
            self._notices += describe_chats(sources, run_tokenizer(config), config.data.seq_length)
        else:
            valid, test = ([split] if split else [] for split in sources[1:])
            if config.layout.context > 1 and (first := sources.train or sources.valid):
                self._notices += _cut_keys(first)
            if training.eval_interval and not valid:
                self._notices.append(
                    '--eval-interval has no effect: the dataset has no "valid" split'
                )
        self.valid = held_out(valid, training.skip_train or training.full_validation)
        self.test = held_out(test, training.skip_train)
        if train := sources.train:
            self.history = continued_custom(record, config, progress)
            stop = samples_left(config, progress).stop
            self.train = CustomSamples(train, stop, training.seed)
            self.uses = [DatasetUse(train.name, train.tokens, 1.0, stop / len(train))]

    def _validation(self, sources: list[Source], progress: Progress) -> list[HeldOut]:
        training = self._config.training
        if training.full_validation:
            return self._whole("validation", sources)
        last, interval = max(training.iterations, progress.iteration), training.eval_interval
        evaluations = 1 + (last // interval - progress.iteration // interval if interval else 0)
        size = self.evaluation_size and (
            progress.validation_samples + evaluations * self.evaluation_size
        )
        if not training.multiple_validation_sets:
            return self._blended("validation", sources, size)
        sets = held_out.apart("validation", sources, size, training.seed, self._indexer)
        return [HeldOut(name, samples, self.evaluation_size) for name, samples in sets.items()]

    def _blended(self, split: str, sources: list[Source], size: int) -> list[HeldOut]:
        samples = held_out.blended(split, sources, size, self._config.training.seed, self._indexer)
        return [] if samples is None else [HeldOut(None, samples, self.evaluation_size)]

    def _whole(self, split: str, sources: list[Source]) -> list[HeldOut]:
        sets = held_out.whole(split, sources, self._indexer)
        return [HeldOut(name, samples, None) for name, samples in sets.items()]

    def _prefetch(self, steps: Iterable[list[MicroBatch]]) -> Prefetcher:
        return Prefetcher(steps, self._topology.device)

    def _load(
        self, samples: Samples | CustomSamples, first: int, count: int, *, pad: bool = False
    ) -> list[MicroBatch]:
        config, data = self._config, self._topology.data
        return load_step(
            samples,
            config.data,
            first=first,
            count=count,
            data_rank=data.rank,
            data_size=data.size,
            micro_batch_size=config.layout.micro_batch_size,
            seed=config.training.seed,
            eod=self._eod,
            pad=pad,
            places=own_places(config.layout, self._topology.context.rank, config.data.seq_length),
        )
