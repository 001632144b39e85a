"""Finds the fastest layouts that fit. Cheap bounds put them in order, and few are simulated."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from megazero.config.axes import AXES
from megazero.config.bit_exact import exact_layout
from megazero.config.flag import key_of
from megazero.config.layout import LayoutConfig, RecomputeConfig, ZeroConfig
from megazero.config.validation import check_run, divisors
from megazero.planning.cluster import Cluster
from megazero.planning.memory import Memory, fits, fullest_rank
from megazero.planning.request import Request
from megazero.planning.shares import Partitioner, Shares
from megazero.planning.timing import TimeModel, Timing

_LARGEST_MICRO_BATCH = 32
_MOST_CHUNKS = 8
_FEWEST_OWN_TOKENS = 4096  # Of a sample. With fewer, attention's chunks cannot fill a GPU.
_CHUNK_FLAGS = {"num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage"}
_TRIES = 2  # Simulations for layouts of one kind.
_SPARE_KINDS = 3  # Simulated beyond those that are shown, in case a bound was loose.


@dataclass(frozen=True)
class Estimate:
    layout: LayoutConfig
    memory: Memory  # Of the fullest rank.
    timing: Timing
    bytes_sent: dict[str, float]  # By axis, in a step, of the rank that sends most.


class Planner:
    def __init__(
        self, request: Request, cluster: Cluster, partitioner: Partitioner | None = None
    ) -> None:
        self.request, self.cluster = request, cluster
        self._partitioner = partitioner or Partitioner(request.config)
        self.fits = cache(self._fits)
        self._batch_unit = math.gcd(*(size for _, size in request.config.training.batch.steps))

    def varied(
        self, *, gpus: int | None = None, fixed: dict[str, object] | None = None
    ) -> "Planner":
        request = self.request if fixed is None else replace(self.request, fixed=fixed)
        cluster = replace(self.cluster, gpus=gpus or self.cluster.gpus)
        return Planner(request, cluster, self._partitioner)

    def shares(self, layout: LayoutConfig) -> Shares:
        return Shares(self._partitioner, layout, cpu=self.cluster.cpu)

    def estimate(self, layout: LayoutConfig) -> Estimate:
        shares = self.shares(layout)
        model = TimeModel(shares, self.cluster)
        sent = max(map(model.bytes_sent, shares.key_ranks), key=lambda sent: sum(sent.values()))
        return Estimate(layout, fullest_rank(shares), model.simulate(), sent)

    def _fits(self, layout: LayoutConfig) -> bool:
        return fits(self.shares(layout), self.cluster.usable_bytes)

    def problems(self, layout: LayoutConfig) -> list[str]:
        return check_run(replace(self.request.config, layout=layout), self.cluster.gpus)

    def best(self, count: int) -> list[Estimate]:
        """The fastest first, each the best of its kind: its grid, schedule and ZeRO stage."""
        found: dict[object, Estimate] = {}
        tried: Counter[object] = Counter()
        ranked: list[Estimate] = []
        for bound, layout in self._by_promise():
            if len(ranked) >= count and bound >= ranked[count - 1].timing.seconds:
                break
            kind = *layout.sizes.values(), layout.expert, layout.schedule, layout.zero.stage
            to_beat = found[kind].timing.seconds if kind in found else math.inf
            promising = tried[kind] < _TRIES and bound < to_beat
            if promising and self.fits(layout) and not self.problems(layout):
                tried[kind] += 1
                if (estimate := self.estimate(layout)).timing.seconds < to_beat:
                    found[kind] = estimate
                ranked = sorted(found.values(), key=lambda estimate: estimate.timing.seconds)
                if len(ranked) == count + _SPARE_KINDS:
                    break
        return ranked[:count]

    def _by_promise(self) -> Iterator[tuple[float, LayoutConfig]]:
        """Layouts with a bound on their step time, lowest first.

        A family shares all but the schedule and the recomputation, and waits in the queue as
        one. A layout comes back with more recomputation each time that it does not fit.
        """
        queue: list[tuple[float, int, LayoutConfig, list[RecomputeConfig] | None]] = []
        order = itertools.count()

        def time_model(layout: LayoutConfig, recompute: RecomputeConfig) -> TimeModel:
            return TimeModel(self.shares(replace(layout, recompute=recompute)), self.cluster)

        def add(layout: LayoutConfig, recomputations: list[RecomputeConfig]) -> None:
            bound = time_model(layout, recomputations[0]).at_least()
            heapq.heappush(queue, (bound, next(order), layout, recomputations))

        for lean in self.leanest():
            for family in self._micro_batches(lean):
                bound = time_model(family, RecomputeConfig()).in_any_schedule()
                heapq.heappush(queue, (bound, next(order), family, None))
        while queue:
            bound, _, lean, recomputations = heapq.heappop(queue)
            if recomputations is None:
                for layout in self._schedules(lean) if self.fits(lean) else ():
                    add(layout, self._recomputations(layout))
                continue
            layout = replace(lean, recompute=recomputations[0])
            yield bound, layout
            if recomputations[1:] and not self.fits(layout):
                add(lean, recomputations[1:])

    def leanest(self) -> Iterator[LayoutConfig]:
        """For each grid and ZeRO setting that can run, the layout that needs least memory."""
        for grid in self.grids():
            layouts = [
                replace(grid, zero=zero, recompute=self._recomputations(grid)[-1])
                for zero in self._zeros(grid)
            ]
            if not self.problems(layouts[0]):
                yield from layouts

    def grids(self) -> Iterator[LayoutConfig]:
        """Those that divide the batch and agree with the fixed flags."""
        fixed, experts = self.request.fixed, self.request.config.model.num_experts
        for grid in self._dense_grids():
            sizes, splits = [grid.expert], [grid.split_experts]
            if experts and "expert_model_parallel_size" not in fixed:
                sizes = divisors(math.gcd(experts, grid.zero_size))
            if experts and grid.tensor > 1 and "expert_tensor_parallel_size" not in fixed:
                splits.append(False)
            for size, split in itertools.product(sizes, splits):
                if grid.zero_size % size == 0:
                    yield replace(grid, expert=size, split_experts=split)

    def _dense_grids(self) -> Iterator[LayoutConfig]:
        fixed = self.request.fixed
        for sizes in self._sizes():
            flags = {key_of(axis.flag): sizes[axis.name] for axis in AXES}
            if not self.request.admits(sizes) or flags | fixed != fixed | flags:
                continue
            layout = self.request.layout(sizes)
            # The trainer falls back from interleaving where it has too few stages or layers.
            kept = fixed.get("pipeline_schedule", layout.schedule) == layout.schedule
            if kept or "pipeline_model_parallel_size" in fixed:
                yield (layout := self._with_micro_batch(layout, layout.micro_batch_size))
                heads = self.request.config.model.num_heads // layout.tensor
                if (
                    layout.context > 1
                    and "cp_comm_type" not in fixed
                    and not heads % layout.context
                ):
                    yield replace(layout, context_kind="a2a")

    def _sizes(self) -> Iterator[dict[str, int]]:
        config, gpus = self.request.config, self.cluster.gpus
        asked = self.request.fixed.get("context_parallel_size", 1)
        # A user's layer may mix tokens in a way of its own, which only a run finds out.
        most = (
            0
            if config.plugins.spec.has_own_layers
            else config.data.seq_length // _FEWEST_OWN_TOKENS
        )
        for tensor in divisors(
            math.gcd(gpus, config.model.num_heads, config.model.ffn_hidden_size)
        ):
            for context in (n for n in divisors(gpus // tensor) if n <= most or n == asked):
                rest = gpus // tensor // context
                for data in divisors(math.gcd(rest, self._batch_unit)):
                    yield {
                        "tensor": tensor,
                        "context": context,
                        "pipeline": rest // data,
                        "data": data,
                    }

    def _zeros(self, grid: LayoutConfig) -> list[ZeroConfig]:
        zero, fixed = grid.zero, self.request.fixed
        shared = max(grid.zero_size, grid.expert_zero_size) > 1
        # Stage 0 sends no less than stage 1, and holds and updates more.
        least = max(zero.least_stage, int(shared))
        stages = range(least, 4) if shared else [least]
        zeros = [zero] if "zero_stage" in fixed else [replace(zero, stage=s) for s in stages]
        node = self.cluster.gpus_per_node // grid.tensor
        if zeros[-1].stage == 3 and not zero.shard_size and node in divisors(grid.zero_size)[1:-1]:
            zeros.append(replace(zeros[-1], shard_size=node))
        return zeros

    def _micro_batches(self, lean: LayoutConfig) -> list[LayoutConfig]:
        if "micro_batch_size" in self.request.fixed or self.request.config.precision.bit_exact:
            return [lean]
        sizes = divisors(self._batch_unit // lean.data)
        return [self._with_micro_batch(lean, s) for s in sizes if s <= _LARGEST_MICRO_BATCH]

    def _schedules(self, lean: LayoutConfig) -> list[LayoutConfig]:
        fixed = self.request.fixed
        layers = self.request.config.model.num_layers + lean.extra_layers
        counts = range(2, min(_MOST_CHUNKS, layers // lean.pipeline) + 1)
        interleaved = [replace(lean, schedule="interleaved", chunks=count) for count in counts]
        if lean.pipeline > 1 and "pipeline_schedule" not in fixed:
            return [lean, replace(lean, schedule="zero-bubble"), *interleaved]
        return interleaved if lean.chunks > 1 and not fixed.keys() & _CHUNK_FLAGS else [lean]

    def _with_micro_batch(self, layout: LayoutConfig, size: int) -> LayoutConfig:
        if self.request.config.precision.bit_exact:
            return exact_layout(layout)
        whole = replace(layout, sequence_parallel=False)
        tokens = size * whole.own_length(self.request.config.data.seq_length)
        split = layout.tensor > 1 and tokens % layout.tensor == 0
        if "sequence_parallel" in self.request.fixed:
            split = layout.sequence_parallel
        return replace(layout, micro_batch_size=size, sequence_parallel=split)

    def _recomputations(self, layout: LayoutConfig) -> list[RecomputeConfig]:
        """From the cheapest to the leanest."""
        if "recompute_granularity" in self.request.fixed:
            return [layout.recompute]
        model = self.request.config.model
        blocks = -(-model.num_layers // (layout.pipeline * layout.chunks))
        some = sorted({blocks * quarters // 4 for quarters in (1, 2, 3)} - {0})
        # Only an attention that stores its scores has anything to gain from selective.
        selective = (model.attention_dropout or model.attention_softcap) and not self.shares(
            layout
        ).fused
        return [
            RecomputeConfig(),
            *([RecomputeConfig("selective")] if selective else []),
            *(RecomputeConfig("full", "block", count) for count in some),
            RecomputeConfig("full"),
        ]
