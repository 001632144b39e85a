"""What each rank of a layout holds and runs, as the trainer's own code divides it."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import torch

from megazero.config.layout import LayoutConfig, ScheduleName
from megazero.config.run import RunConfig
from megazero.distributed.fake import FakeTopology
from megazero.kernels.selection.backends import torch_kernels
from megazero.models.decoder import Decoder, stage_blocks
from megazero.pipeline.actions import Schedule
from megazero.pipeline.layers import Layer
from megazero.pipeline.schedules import make_schedule
from megazero.zero.flat import FlatLayout

Matrix = tuple[int, ...]  # Outputs and inputs, on one rank.


class UnitSize(NamedTuple):
    """A ZeRO unit, in elements."""

    name: str
    whole: int
    shard: int


Units = tuple[UnitSize, ...]


@dataclass(frozen=True)
class Layers:
    """The three kinds of layer on a rank. A tied table is the same unit at both ends."""

    embedding: Units
    block: Units
    output: Units
    qkv: Matrix
    out: Matrix
    up: Matrix
    down: Matrix
    table: Matrix


class StageShape(NamedTuple):
    blocks: int
    first: bool
    last: bool


class Partitioner:
    """Remembers what layouts have in common, as a search asks about thousands."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.dtype: torch.dtype = getattr(torch, config.precision.dtype)
        self.layers = cache(self._layers)
        self.stages = cache(self._stages)
        self.schedule = cache(make_schedule)
        self.block_times: dict[object, Any] = {}
        self._one_block_model = cache(self._build)

    def _build(self, tensor: int, vocab_multiple: int) -> list[Layer]:
        layout = LayoutConfig(tensor=tensor, vocab_multiple=vocab_multiple)
        model = replace(self.config.model, num_layers=1)
        decoder = Decoder(model, layout, FakeTopology(layout), torch_kernels(), seq_length=1)
        return decoder.stages[0]

    def _layers(self, tensor: int, vocab_multiple: int, shards: int) -> Layers:
        def units(layer: Layer) -> Units:
            flats = {
                name: FlatLayout(
                    [sharded.spec.local_shape(tensor) for sharded in sharded_params], 0, shards
                )
                for name, sharded_params in layer.units.items()
            }
            return tuple(UnitSize(name, flat.size, flat.shard_size) for name, flat in flats.items())

        def matrix(layer: Layer, name: str) -> Matrix:
            specs = (
                sharded.spec
                for sharded_params in layer.units.values()
                for sharded in sharded_params
            )
            return next(spec for spec in specs if spec.name.endswith(name)).local_shape(tensor)

        embedding, block, output = self._one_block_model(tensor, vocab_multiple)
        return Layers(
            embedding=units(embedding),
            block=units(block),
            output=units(output),
            **{name: matrix(block, f".{name}.weight") for name in ("qkv", "out", "up", "down")},
            table=matrix(embedding, "embedding.weight"),
        )

    def _stages(self, pipeline: int, chunks: int) -> tuple[list[StageShape], list[int]]:
        """Each stage, and the ranks at the ends of each run of ranks whose stages are alike."""
        layout = LayoutConfig(pipeline=pipeline, chunks=chunks)
        blocks = stage_blocks(self.config.model, layout, self.config.data.seq_length)
        stages = [StageShape(len(b), s == 0, s == len(blocks) - 1) for s, b in enumerate(blocks)]
        runs = [list(run) for _, run in groupby(range(pipeline), lambda r: stages[r::pipeline])]
        return stages, sorted({rank for run in runs for rank in (run[0], run[-1])})


class Shares:
    """One layout's division of the model and the batch. A rank here is a pipeline rank."""

    def __init__(self, partitioner: Partitioner, layout: LayoutConfig, *, cpu: bool) -> None:
        config, zero = partitioner.config, layout.zero
        self._partitioner, self.block_times = partitioner, partitioner.block_times
        self.config, self.layout, self.cpu = config, layout, cpu
        self.fused = not cpu and config.runtime.kernel_backend != "torch"  # Triton's kernels run.
        self.element = partitioner.dtype.itemsize
        self.shards = (zero.shard_size or layout.data) if zero.stage else 1
        self.gradients_persistent = zero.keeps_whole_gradients(self.shards)
        self.weights_persistent = zero.keeps_whole_weights(self.shards)
        self.layers = partitioner.layers(layout.tensor, layout.vocab_multiple, self.shards)
        # No rank holds or does more than one of the `key_ranks`.
        self.stages, self.key_ranks = partitioner.stages(layout.pipeline, layout.chunks)
        samples = config.training.batch.final_size // layout.data
        self.micro_batches = samples // layout.micro_batch_size
        self.tokens = layout.micro_batch_size * config.data.seq_length
        # The bytes of an activation between layers: of all tokens, and of those that a rank keeps.
        self.whole_activation = self.tokens * config.model.hidden_size * self.element
        self.activation = self.whole_activation // (
            layout.tensor if layout.sequence_parallel else 1
        )

    @property
    def optimizer_copies(self) -> int:
        """The fp32 values that the optimizer keeps for a parameter, with a master weight."""
        optimizer = self.config.optimizer
        return (2 if optimizer.kind == "adam" else bool(optimizer.momentum)) + (self.element < 4)

    def stages_of(self, rank: int) -> list[StageShape]:
        return self.stages[rank :: self.layout.pipeline]

    def units_of(self, rank: int) -> Counter[UnitSize]:
        stages, layers = self.stages_of(rank), self.layers
        ends = layers.embedding * stages[0].first + layers.output * stages[-1].last
        blocks = sum(stage.blocks for stage in stages)
        return Counter(dict.fromkeys(ends, 1) | dict.fromkeys(layers.block, blocks))

    def recomputed(self, stage: StageShape) -> tuple[int, int]:
        """How many of a stage's blocks backward runs again, and how many of those at a time."""
        recompute = self.layout.recompute
        if recompute.granularity != "full" or not stage.blocks:
            return 0, 1
        count = min(recompute.num_layers, stage.blocks)
        return (stage.blocks, count) if recompute.method == "uniform" else (count, 1)

    def short_schedule(self) -> tuple[Schedule, int]:
        """The schedule with just enough micro-batches for its steady state, and their number."""
        layout = self.layout
        count = _steady_count(layout.schedule, layout.pipeline, self.micro_batches)
        schedule = self._partitioner.schedule(
            layout.schedule, layout.pipeline, layout.chunks, count
        )
        return schedule, count


def _steady_count(schedule: ScheduleName, ranks: int, micro_batches: int) -> int:
    """Two rounds, of which the first is as long as the longest of the full schedule."""
    if schedule == "gpipe" or micro_batches < 3 * ranks:
        return micro_batches
    longest = -(-micro_batches // (micro_batches // ranks))
    return max(2 * ranks, 2 * longest - 1)
