"""A run's samples, as this rank's micro-batches."""

from collections.abc import Iterable, Iterator

from megazero.config.run import RunConfig
from megazero.data.loader import Prefetcher, load_step
from megazero.data.samples import Samples
from megazero.data.splits import SplitSizes, build_splits
from megazero.distributed.topology import Topology
from megazero.errors import UsageError


class DataLoaders:
    def __init__(self, config: RunConfig, topology: Topology, eod: int | None) -> None:
        self._config, self._topology, self._eod = config, topology, eod
        training = config.training
        self.evaluation_size = training.eval_iterations * training.batch.final_size
        interval = training.eval_interval
        evaluations = 1 + (training.iterations // interval if interval else 0)
        sizes = SplitSizes(
            training.samples, evaluations * self.evaluation_size, self.evaluation_size
        )
        with topology.watchdog.busy("building the sample index"):
            self.splits = build_splits(
                config.data, sizes, seed=training.seed, vocab_size=config.model.vocab_size, eod=eod
            )
        fingerprints = topology.world.all_gather_object(self.splits.fingerprint)
        if odd := [rank for rank, theirs in enumerate(fingerprints) if theirs != fingerprints[0]]:
            raise UsageError(
                f"the data that {topology.grid.describe(odd[0])} reads differs from rank 0's; "
                "give every machine the same copy"
            )

    def training(self, iteration: int, consumed_samples: int) -> Prefetcher:
        """The remaining iterations' batches."""
        training = self._config.training

        def spans(first: int) -> Iterator[range]:
            for _ in range(iteration, training.iterations):
                span = range(first, first + training.batch.size_at(first))
                yield span
                first = span.stop

        return self._load(self.splits.train, spans(consumed_samples))

    def evaluation(self, samples: Samples, first: int) -> Prefetcher:
        """One evaluation's batches. It ends early, each sample counted once, if `samples` do."""
        size, first = self._config.training.batch.final_size, first % len(samples)
        starts = range(first, min(first + self.evaluation_size, len(samples)), size)
        return self._load(samples, (range(start, start + size) for start in starts))

    def _load(self, samples: Samples | None, spans: Iterable[range]) -> Prefetcher:
        config, data = self._config, self._topology.data
        steps = (
            load_step(
                samples,
                config.data,
                first=span.start,
                count=len(span),
                data_rank=data.rank,
                data_size=data.size,
                micro_batch_size=config.layout.micro_batch_size,
                seed=config.training.seed,
                eod=self._eod,
            )
            for span in spans
            if samples is not None
        )
        return Prefetcher(steps, self._topology.device)
