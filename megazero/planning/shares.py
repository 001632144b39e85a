"""What each rank of a layout holds and runs, as the trainer's own code divides it."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from typing import Any, NamedTuple

import torch

from megazero.config.layout import LayoutConfig, RecomputeConfig, ScheduleName
from megazero.config.optimization import BatchSchedule
from megazero.config.run import RunConfig
from megazero.config.validation import divisors
from megazero.diagnostics.dry_run import blank_step
from megazero.distributed.fake import FakeTopology
from megazero.kernels.fp8 import TILE
from megazero.kernels.selection.backends import torch_kernels
from megazero.models.assembly import EMBEDDING, is_built_in, make_layer
from megazero.models.decoder import build_context, stage_blocks
from megazero.models.spec import DECODER
from megazero.optim.matrices import fused_matrices
from megazero.pipeline.actions import Schedule
from megazero.pipeline.batch import MicroBatch
from megazero.pipeline.layers import Layer
from megazero.pipeline.schedules import make_schedule
from megazero.planning.tracing import Costs, extra_costs, plain, split_linears
from megazero.sharding.spec import MUON_GROUP
from megazero.zero.flat import FlatLayout

_NOTHING = Costs()
Matrix = tuple[int, ...]  # Outputs and inputs, on one rank.


class UnitSize(NamedTuple):
    """A ZeRO unit, in elements."""

    name: str
    whole: int
    shard: int
    trainable: bool
    of_experts: bool  # It is held, and sharded, by other ranks than the rest.
    of_muon: bool


Units = tuple[UnitSize, ...]


class Linear(NamedTuple):
    matrix: Matrix
    column_parallel: bool
    adapted: bool  # By LoRA.


class Block(NamedTuple):
    """One kind of block, on a rank."""

    number: int  # Of the first block of its kind.
    units: Units
    linears: tuple[Linear, ...]
    matrices: tuple[tuple[int, int, int], ...]  # Muon's, whole: short side, long side, how many.


@dataclass(frozen=True)
class Layers:
    """The kinds of layer on a rank. A tied table is the same unit at both ends."""

    embedding: Units
    blocks: tuple[Block, ...]
    output: Units
    table: Matrix
    # The plain built-in block's. Any other is priced by how it differs from that.
    qkv: Matrix
    out: Matrix
    up: Matrix
    down: Matrix


class StageShape(NamedTuple):
    blocks: tuple[int, ...]  # Each one's kind: its place in `Layers.blocks`.
    first: bool
    last: bool


class Partitioner:
    """Remembers what layouts have in common, as a search asks about thousands."""

    def __init__(self, config: RunConfig) -> None:
        self.config, self.spec = config, config.plugins.spec
        # FP8 is priced by formulas, and its layers would refuse some of the layouts that are tried.
        self._built = replace(config, precision=replace(config.precision, fp8=None))
        self.dtype: torch.dtype = getattr(torch, config.precision.dtype)
        self.layers = cache(self._layers)
        self.stages = cache(self._stages)
        self.schedule = cache(make_schedule)
        self.traced = cache(self._traced)
        self.block_times: dict[object, Any] = {}
        self._layer = cache(self._build)
        self._batch = cache(self._blank_batch)
        firsts: dict[object, int] = {}
        numbers = [firsts.setdefault(self._kind(n), n) for n in range(config.model.num_layers)]
        self._examples = list(firsts.values())
        self.kinds = tuple(map(self._examples.index, numbers))  # Of each block.

    def _kind(self, number: int) -> object:
        """Blocks cost the same if they have the same modules, shapes, switches and windows."""
        model, fp8 = self.config.model, self.config.precision.fp8
        in_fp8 = fp8 and fp8.covers(number, model.num_layers)
        if self.spec.block is None:
            return in_fp8, model.window_of(number), model.has_experts(number)
        return in_fp8, tuple(
            (
                (path, type(module)),
                tuple((p.shape, p.requires_grad) for p in module.parameters(recurse=False)),
                tuple(x for x in vars(module).values() if isinstance(x, bool | None)),
                getattr(module, "window", None),
            )
            for path, module in self._layer(True, LayoutConfig(), number).module.named_modules()
        )

    def _build(self, own: bool, layout: LayoutConfig, number: int) -> Layer:
        config = replace(self._built if own else plain(self._built), layout=layout)
        build = build_context(config, FakeTopology(layout), torch_kernels())
        return make_layer(self.spec if own else DECODER, build, number, seed=0)[0]

    def _layers(self, layout: LayoutConfig, shards: int, expert_shards: int) -> Layers:
        """`layout` says only what shapes a rank's parameters."""

        def layer(number: int, own: bool = True) -> Layer:
            return self._layer(own, layout, number)

        def units(layer: Layer) -> Units:
            shapes = defaultdict(list)
            for owner, sharded_params in layer.params_by_bucket.items():
                for sharded in sharded_params:
                    spec, trainable = sharded.spec, sharded.param.requires_grad
                    key = (
                        owner,
                        trainable,
                        bool(spec.own_experts),
                        spec.optimizer_group == MUON_GROUP,
                    )
                    shapes[key].append(tuple(sharded.param.shape))
            flats = {
                k: FlatLayout(x, 0, expert_shards if k[2] else shards) for k, x in shapes.items()
            }
            return tuple(UnitSize(k[0], x.size, x.shard_size, *k[1:]) for k, x in flats.items())

        def linears(layer: Layer) -> tuple[Linear, ...]:
            return tuple(
                Linear(tuple(x.sharded_params[0].param.shape), bool(x.splits_output), bool(x.lora))
                for x in split_linears(layer)
            )

        def matrices(layer: Layer) -> tuple[tuple[int, int, int], ...]:
            specs = (x.spec for x in layer.sharded_params if x.spec.optimizer_group == MUON_GROUP)
            found = (
                x for spec in specs for x in fused_matrices(spec, self.config.optimizer.muon_qkv)
            )
            counts = Counter((min(x.shape), max(x.shape)) for x in found)
            return tuple((*sides, count) for sides, count in counts.items())

        return Layers(
            units(layer(EMBEDDING)),
            tuple(
                Block(n, units(layer(n)), linears(layer(n)), matrices(layer(n)))
                for n in self._examples
            ),
            units(layer(self.config.model.num_layers)),
            tuple(layer(EMBEDDING, own=False).sharded_params[0].param.shape),
            *(linear.matrix for linear in linears(layer(0, own=False))),
        )

    def _stages(self, pipeline: int, chunks: int) -> tuple[list[StageShape], list[int]]:
        """Each stage, and the ranks at the ends of each run of ranks whose stages are alike."""
        layout = LayoutConfig(pipeline=pipeline, chunks=chunks)
        blocks = stage_blocks(self.config.model, layout, self.config.data.seq_length)
        stages = [
            StageShape(self.kinds[own.start : own.stop], stage == 0, stage == len(blocks) - 1)
            for stage, own in enumerate(blocks)
        ]
        runs = [list(run) for _, run in groupby(range(pipeline), lambda r: stages[r::pipeline])]
        return stages, sorted({rank for run in runs for rank in (run[0], run[-1])})

    def _blank_batch(self, size: int) -> MicroBatch:
        training = replace(self.config.training, batch=BatchSchedule(((0, size),)))
        layout = LayoutConfig(micro_batch_size=size)
        return blank_step(replace(self.config, layout=layout, training=training))[0]

    def _traced(self, layout: LayoutConfig, number: int, fused: bool) -> Costs:
        config = replace(self._built, layout=layout)
        return extra_costs(config, number, self._batch(layout.micro_batch_size), fused)


class Shares:
    """One layout's division of the model and the batch. A rank here is a pipeline rank."""

    def __init__(self, partitioner: Partitioner, layout: LayoutConfig, *, cpu: bool) -> None:
        config, zero = partitioner.config, layout.zero
        self._partitioner, self.block_times = partitioner, partitioner.block_times
        self.kinds = partitioner.kinds
        self.config, self.layout, self.cpu = config, layout, cpu
        self.fused = not cpu and config.runtime.kernel_backend != "torch"  # Triton's kernels run.
        self.element = partitioner.dtype.itemsize
        self.bit_exact = config.precision.bit_exact
        self.grad_element = 8 if self.bit_exact else 4  # As it is summed and sent.
        self.shards, self.expert_shards = map(
            zero.shards_among, (layout.zero_size, layout.expert_zero_size)
        )
        most = max(self.shards, self.expert_shards)
        self.gradients_persistent = zero.keeps_whole_gradients(most)
        self.weights_persistent = zero.keeps_whole_weights(most)
        self.layers = partitioner.layers(
            self._shaping(layout.expert), self.shards, self.expert_shards
        )
        # No rank holds or does more than one of the `key_ranks`.
        self.stages, self.key_ranks = partitioner.stages(layout.pipeline, layout.chunks)
        samples = config.training.batch.final_size // layout.data
        self.micro_batches = samples // layout.micro_batch_size
        self.own_length = layout.own_length(config.data.seq_length)
        self.tokens = layout.micro_batch_size * self.own_length
        # The bytes of an activation between layers: of all tokens, and of those that a rank keeps.
        self.whole_activation = self.tokens * config.model.hidden_size * self.element
        self.activation = self.whole_activation // (
            layout.tensor if layout.sequence_parallel else 1
        )

    def blocks_of(self, rank: int) -> list[Block]:
        """One for each transformer block in the rank's stages."""
        return [self.layers.blocks[kind] for stage in self.stages_of(rank) for kind in stage.blocks]

    def optimizer_bytes(self, unit: UnitSize) -> int:
        """Of its shard's state, with the master weights."""
        copies = self.config.optimizer.state_copies(unit.of_muon) + (self.element < 4)
        return 4 * copies * unit.shard * unit.trainable

    def fp8_bytes(self, number: int) -> float:
        """Of an element in FP8, with its share of a scale. 0 if that block is not in FP8."""
        fp8 = self.config.precision.fp8
        return 33 / 32 if fp8 and fp8.covers(number, self.config.model.num_layers) else 0

    @property
    def sends_fp8(self) -> bool:
        """Whether sequence parallelism's gathers carry FP8, in the blocks that use it."""
        return self.layout.sequence_parallel and not self.tokens // self.layout.tensor % TILE

    def gathered_forms(self, number: int) -> tuple[float, float]:
        """The sizes in which a block gathers an operand, as shares of the run's precision.

        They are for its matmul, and for the weight's gradient.
        """
        fp8, cast = self.config.precision.fp8, self.fp8_bytes(number) / self.element
        return (cast, cast if fp8.wgrad else 1) if fp8 and cast and self.sends_fp8 else (1, 1)

    def gathered_gradient(self, number: int) -> float:
        """The same for a row-parallel linear's gradient, which in FP8 travels in both forms."""
        plain, kept = self.gathered_forms(number)
        return plain + kept if plain < 1 else 1

    def cast_weight_bytes(self, block: Block) -> int:
        """Its weights in FP8, plain and transposed."""
        elements = sum(math.prod(linear.matrix) for linear in block.linears)
        return int(2 * elements * self.fp8_bytes(block.number))

    def _shaping(self, expert: int) -> LayoutConfig:
        """The settings that shape a rank's parameters, on the fewest ranks."""
        layout = self.layout
        return LayoutConfig(
            tensor=layout.tensor,
            data=expert,
            expert=expert,
            split_experts=layout.split_experts,
            vocab_multiple=layout.vocab_multiple,
        )

    def extra(self, number: int) -> Costs:
        """What a micro-batch costs in that layer beyond the plain built-in one."""
        layout, model, length = self.layout, self.config.model, self.config.data.seq_length
        is_block = 0 <= number < model.num_layers
        sparse = is_block and model.has_experts(number)
        usual = not (sparse or (is_block and model.latent_attention))
        if usual and is_built_in(self._partitioner.spec, number, model.num_layers):
            return _NOTHING
        # At an even load, all sizes that leave a rank several experts give it the same rows.
        expert = layout.expert if sparse else 1
        if 1 < expert < (model.num_experts or 0):
            expert = divisors(model.num_experts or 0)[1]
        # Costs grow with the samples, so as few are traced as the layout allows.
        samples = (
            layout.tensor // math.gcd(layout.tensor, length) if layout.sequence_parallel else 1
        )
        felt = replace(
            self._shaping(expert),
            micro_batch_size=samples,
            sequence_parallel=layout.sequence_parallel,
            schedule="zero-bubble" if layout.schedule == "zero-bubble" else "1f1b",
            recompute=RecomputeConfig("selective" if self.selective else "none"),
        )
        one = self._partitioner.traced(felt, number, self.fused and find_spec("triton") is not None)
        scaled = Costs._make(cost * self.tokens // (samples * length) for cost in one)
        return scaled._replace(calls=one.calls)

    @property
    def selective(self) -> bool:
        return self.layout.recompute.granularity == "selective"

    def block_units(self, stage: StageShape) -> Units:
        blocks = self.layers.blocks
        if len(blocks) == 1:
            return blocks[0].units * len(stage.blocks)
        return tuple(unit for kind in stage.blocks for unit in blocks[kind].units)

    def stages_of(self, rank: int) -> list[StageShape]:
        return self.stages[rank :: self.layout.pipeline]

    def units_of(self, rank: int) -> Counter[UnitSize]:
        stages, layers = self.stages_of(rank), self.layers
        ends = layers.embedding * stages[0].first + layers.output * stages[-1].last
        units = Counter(dict.fromkeys(ends, 1))
        for kind, block in enumerate(layers.blocks):
            units.update(dict.fromkeys(block.units, sum(s.blocks.count(kind) for s in stages)))
        return +units

    def recomputed(self, stage: StageShape) -> tuple[int, int]:
        """How many of a stage's blocks backward runs again, and how many of those at a time."""
        recompute = self.layout.recompute
        if recompute.granularity != "full" or not stage.blocks:
            return 0, 1
        count = min(recompute.num_layers, len(stage.blocks))
        return (len(stage.blocks), count) if recompute.method == "uniform" else (count, 1)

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
