"""How long a step takes: a cost for each pass of each stage, played through the simulator."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from megazero.models.assembly import EMBEDDING
from megazero.pipeline.actions import Compute, Pass
from megazero.pipeline.simulator import Span, simulate
from megazero.planning.cluster import FP32_RATE, Cluster
from megazero.planning.context_costs import context_costs
from megazero.planning.expert_costs import expert_costs
from megazero.planning.layer_times import BACKWARD_CALLS, LayerTimes, Passes
from megazero.planning.muon_costs import muon_costs
from megazero.planning.shares import Shares, StageShape, Units, UnitSize

_MUON_BYTES = 64  # For an element, in the passes that one fused kernel would not need.
# With --bit-exact: to add a sample's element to the integers, and for the norm and the fingerprint.
_ROUNDING_BYTES, _TOTALS_BYTES = 16, 168


@dataclass(frozen=True)
class Timing:
    seconds: float
    bubble: float  # The pipeline's idle time, as a share of the time that its ranks work.
    timeline: dict[Compute, Span]  # Of the short schedule.


class TimeModel(LayerTimes):
    def __init__(self, shares: Shares, cluster: Cluster) -> None:
        super().__init__(shares, cluster)
        layout, stride = shares.layout, self._stride
        self._pipeline = cluster.link(layout.pipeline, stride("pipeline"), ring=False)
        holders = [
            (layout.zero_size, shares.shards, self._nearest),
            (layout.expert_zero_size, shares.expert_shards, self._same_experts),
        ]
        # By `UnitSize.of_experts`.
        self._shards = [cluster.link(shards, apart) for _, shards, apart in holders]
        self._replicas = [cluster.link(n // shards, apart * shards) for n, shards, apart in holders]
        self._passes = cache(self._with_messages)

    def in_any_schedule(self) -> float:
        """A bound from the blocks alone: a rank's share, or one micro-batch through them all."""
        shares = self._shares
        shared = alone = 0.0
        for kind, own in enumerate(self._blocks):
            block, count = (
                self._stage_passes(StageShape((kind,), False, False)),
                shares.kinds.count(kind),
            )
            shared += count * sum(block) * shares.micro_batches / shares.layout.pipeline
            alone += count * (block.forward + own.backward)
        return max(shared, alone)

    def at_least(self) -> float:
        """A bound that needs no simulation: a rank's own work, after the stages before it."""
        shares = self._shares
        split = shares.layout.schedule == "zero-bubble"
        passes = [self._passes(stage) for stage in shares.stages[: shares.layout.pipeline]]
        leads = [each.forward if split else sum(each) for each in passes]
        busiest = max(
            sum(leads[:rank]) + shares.micro_batches * self._busy(rank) for rank in shares.key_ranks
        )
        return busiest + self._between_steps(0)

    def simulate(self) -> Timing:
        shares = self._shares
        schedule, count = shares.short_schedule()
        costs = [dict(zip(Pass, self._passes(stage), strict=True)) for stage in shares.stages]
        timeline = simulate(schedule, lambda action: costs[action.stage][action.kind])
        busy = [self._busy(rank) for rank in range(shares.layout.pipeline)]
        # In the steady state, each further micro-batch takes what the slowest rank needs for it.
        seconds = max(span.end for span in timeline.values())
        seconds += (shares.micro_batches - count) * max(busy)
        bubble = seconds * len(busy) / (shares.micro_batches * sum(busy)) - 1
        seconds += max(map(self._between_steps, shares.key_ranks))
        return Timing(seconds, max(bubble, 0), timeline)

    def bytes_sent(self, rank: int) -> dict[str, float]:
        """In a step, by axis."""
        shares, layers = self._shares, self._shares.layers
        stages, units, count = shares.stages_of(rank), shares.units_of(rank), shares.micro_batches
        experts = [expert_costs(shares, block.number) for block in layers.blocks]
        halves = sum(map(self._exchanges, stages))

        def among_shards(moved: Iterable[UnitSize]) -> float:
            return sum(self._shards[unit.of_experts].sent(unit.whole) for unit in moved)

        whole = among_shards(units.elements())
        gathered = shares.element * whole
        if not shares.weights_persistent:
            reads = among_shards(u for s in stages for units in self._reads(s) for u in units)
            gathered = count * shares.element * reads
        wide = shares.grad_element
        scattered = wide * whole * (1 if shares.gradients_persistent else count)
        summed = sum(
            2 * self._replicas[u.of_experts].sent(wide * u.shard) for u in units.elements()
        )
        muon = [unit for unit in units.elements() if unit.of_muon]
        summed += sum(2 * self._replicas[u.of_experts].sent(4 * u.shard) for u in muon)
        dispatched = sum(
            sum(4 * experts[kind].sent for kind in s.blocks)
            + sum(2 * experts[kind].sent for kind in s.blocks[: shares.recomputed(s)[0]])
            for s in stages
        )
        messages = count * sum(2 - stage.first - stage.last for stage in stages)
        tied = wide * layers.embedding[0].shard * self._sums_tied_table(rank)
        window_of = shares.config.model.window_of
        costs = [context_costs(shares, window_of(block.number)) for block in layers.blocks]
        attending = sum(
            sum(costs[kind].forward + costs[kind].backward for kind in s.blocks)
            + sum(costs[kind].forward for kind in s.blocks[: shares.recomputed(s)[0]])
            for s in stages
        )
        return {
            "tensor": count * halves * self._tensor.sent(shares.whole_activation),
            "context": count * attending,
            "pipeline": messages * shares.activation + tied,
            "expert": count * dispatched,
            "muon": sum(self._to_workers(unit) for unit in muon),
            "data": gathered + scattered + summed,
        }

    def _exchanges(self, stage: StageShape) -> float:
        """A micro-batch's tensor-parallel gathers and scatters, in whole activations.

        An all-reduce is one of each.
        """
        shares, layout = self._shares, self._shares.layout
        # With --bit-exact, each of a rank's slices sends a term of its own.
        scatter = (shares.config.precision.bit_exact_slices or layout.tensor) / layout.tensor
        total = (1 + scatter) * (stage.first + stage.last)
        for place, block in enumerate(shares.layers.blocks[kind] for kind in stage.blocks):
            plain, kept = shares.gathered_forms(block.number)
            forwards = 1 + (place < shares.recomputed(stage)[0])
            total += (forwards + 1) * expert_costs(shares, block.number).exchanges
            for linear in block.linears:
                if linear.column_parallel:
                    # Under sequence parallelism, its input is gathered again.
                    total += forwards * plain + layout.sequence_parallel * kept + scatter
                else:
                    total += forwards * scatter + shares.gathered_gradient(block.number)
        return total

    def _to_workers(self, unit: UnitSize) -> float:
        """Muon's bytes, there and back. An average rank keeps its share of them."""
        shares = self._shares
        holders = shares.layout.expert_zero_size if unit.of_experts else shares.layout.zero_size
        replicas = holders * unit.shard / unit.whole
        staying = replicas / (shares.layout.tensor * shares.layout.zero_size)
        element = 4 if shares.config.optimizer.muon_fp32 else 2
        return 2 * element * unit.shard / replicas * (1 - staying)

    def _busy(self, rank: int) -> float:
        """What a micro-batch costs a rank."""
        return sum(sum(self._passes(stage)) for stage in self._shares.stages_of(rank))

    def _stage_passes(self, stage: StageShape) -> Passes:
        shares, layout = self._shares, self._shares.layout
        forward = backward = weights = 0.0
        recomputed = stage.blocks[: shares.recomputed(stage)[0]]
        for kind, block in enumerate(self._blocks):
            count = stage.blocks.count(kind)
            forward, weights = forward + count * block.forward, weights + count * block.weights
            backward += count * block.backward + recomputed.count(kind) * block.forward
        if stage.first:
            embedding = self._moving(4 * shares.whole_activation) + self._exchange()
            embedding += self._traced_seconds(shares.extra(EMBEDDING)) / 2
            forward, backward = forward + embedding, backward + embedding
        if stage.last:
            backward += self._output()
        if shares.bit_exact:
            held = (*shares.layers.embedding * stage.first, *shares.layers.output * stage.last)
            elements = sum(u.whole for u in (*held, *shares.block_units(stage)) if u.trainable)
            weights += self._moving(_ROUNDING_BYTES * elements)
        if layout.schedule != "zero-bubble":
            backward, weights = backward + weights, 0.0

        read_forward, read_backward = self._reads(stage)
        gather = 0 if shares.weights_persistent else shares.element
        forward = self._beside(forward, self._gather(read_forward, gather))
        returning = self._gather(read_backward, gather)
        if not shares.gradients_persistent:
            ends = {*shares.layers.embedding * stage.first, *shares.layers.output * stage.last}
            returning += self._scatter((*ends, *shares.block_units(stage)))
        return Passes(forward, self._beside(backward + weights, returning) - weights, weights)

    def _with_messages(self, stage: StageShape) -> Passes:
        forward, backward, weights = self._stage_passes(stage)
        message = self._pipeline.send(self._shares.activation)
        ahead, back = message * (not stage.last), message * (not stage.first)
        if self._shares.layout.chunks > 1:  # Only this has other work while a message travels.
            return Passes(self._beside(forward, ahead), self._beside(backward, back))
        return Passes(forward + ahead, backward + back, weights)

    def _reads(self, stage: StageShape) -> tuple[Units, Units]:
        """The units that a stage's forward reads, and its backward."""
        layers = self._shares.layers
        blocks = self._shares.block_units(stage)
        return layers.embedding * stage.first + blocks, blocks + layers.output * stage.last

    def _between_steps(self, rank: int) -> float:
        """The last reductions, the update, and the gathers that the next forward waits for."""
        shares, zero = self._shares, self._shares.layout.zero
        units = tuple(shares.units_of(rank).elements())
        passes = [self._passes(stage) for stage in shares.stages_of(rank)]
        shard, largest = sum(unit.shard for unit in units), max(units, key=lambda u: u.whole)

        summing = self._sum_replicas(units)
        summing += self._scatter(units) if shares.gradients_persistent else 0
        seconds = self._beyond(summing, sum(each.backward + each.weights for each in passes))
        gathering = self._gather(units, shares.element * shares.weights_persistent)
        seconds += self._beyond(gathering, sum(each.forward for each in passes))
        if self._overlaps:  # Nothing is left to hide the last reduction, or the first gather.
            last = self._scatter((largest,)) + self._sum_replicas((largest,))
            seconds = max(seconds, last + self._gather((largest,), shares.element))
        if self._sums_tied_table(rank):
            seconds += self._pipeline.send(shares.grad_element * shares.layers.embedding[0].shard)

        # The norm and the update read the gradient; the update reads and writes the rest.
        state = sum(map(shares.optimizer_bytes, units)) + shard * shares.element
        update = self._moving((_TOTALS_BYTES if shares.bit_exact else 8) * shard + 2 * state)
        if zero.offload_optimizer or zero.offload_param:
            update = max(update, state / (self._cluster.host_speed * 1e9))
        update += self._muon(rank, tuple(unit for unit in units if unit.of_muon))
        if shares.weights_persistent:  # Otherwise each pass casts them.
            update += self._moving(2 * sum(map(shares.cast_weight_bytes, shares.blocks_of(rank))))
        return seconds + self._with_host(update, BACKWARD_CALLS * len(units))

    def _muon(self, rank: int, units: Units) -> float:
        """Nothing hides any of it."""
        if not units:
            return 0.0
        shares, costs = self._shares, muon_costs(self._shares, rank)
        layout, exact = shares.layout, shares.config.optimizer.muon_fp32
        rate = 1.0 if self._cluster.cpu or exact == (shares.element == 4) else FP32_RATE
        seconds = costs.flops / (self._cluster.teraflops * 1e12 * (rate if exact else 1 / rate))
        link = self._cluster.all_to_all(layout.tensor * shares.shards, 1)
        seconds += 2 * link.send(link.sent(costs.elements * (4 if exact else 2)))
        moved = _MUON_BYTES * sum(unit.shard for unit in units)
        return seconds + self._sum_replicas(units) + self._moving(moved)

    def _sums_tied_table(self, rank: int) -> bool:
        ranks = self._shares.layout.pipeline
        return self._shares.config.model.tied_embeddings and ranks > 1 and rank in (0, ranks - 1)

    def _gather(self, units: Units, element: int) -> float:
        if not element:
            return 0.0
        seconds = 0.0
        for of_experts, whole, shard, count in _by_holders(units):
            seconds += self._shards[of_experts].gather(element * whole, count)
            fetched = element * shard * self._shares.layout.zero.offload_param
            seconds += fetched / (self._cluster.host_speed * 1e9)
        return seconds

    def _scatter(self, units: Units) -> float:
        seconds, wide = 0.0, self._shares.grad_element
        for of_experts, whole, shard, count in _by_holders(units):
            # Sums that are passes of their own: of what the CPU receives, and into a kept shard.
            added = (whole - shard) * self._cluster.cpu
            added += shard * (shard < whole and not self._shares.gradients_persistent)
            seconds += self._shards[of_experts].gather(wide * whole, count)
            seconds += self._moving(3 * wide * added)
        return seconds

    def _sum_replicas(self, units: Units) -> float:
        totals, wide = _by_holders(units), self._shares.grad_element
        return sum(2 * self._replicas[kind].gather(wide * shard, n) for kind, _, shard, n in totals)


def _by_holders(units: Units) -> Iterator[tuple[bool, int, int, int]]:
    """For dense units, then for experts': their elements whole and in a shard, and their number."""
    for of_experts in (False, True):
        if own := [unit for unit in units if unit.of_experts == of_experts]:
            yield of_experts, sum(u.whole for u in own), sum(u.shard for u in own), len(own)
