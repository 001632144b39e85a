"""The most bytes that a rank's tensors take during a step."""

from collections import deque
from dataclasses import dataclass, replace
from functools import cache

from megazero.pipeline.actions import Pass
from megazero.planning.activations import activations
from megazero.planning.muon_costs import muon_costs
from megazero.planning.shares import Shares, StageShape, Units, UnitSize

_BATCH_BYTES = 28  # For a token: itself, its label, its position and its mask.
_PERSISTENT_SCATTERS = 4  # Reductions of persistent gradients that may be in flight at once.


@dataclass(frozen=True)
class Memory:
    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int  # Gathered weights, gradients on their way, and offloaded state passing through.
    offloaded: int  # In host memory, and not part of the peak.

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers


def fullest_rank(shares: Shares) -> Memory:
    model = MemoryModel(shares)
    return max(map(model.of_rank, shares.key_ranks), key=lambda memory: memory.peak)


def fits(shares: Shares, limit: float) -> bool:
    model = MemoryModel(shares)
    peaks = (model.of_rank(rank).peak for rank in shares.key_ranks)
    return model.at_least() <= limit and all(peak <= limit for peak in peaks)


class MemoryModel:
    """Follows a rank through its schedule, and each backward through its layers."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._blocks = [activations(shares, block) for block in shares.layers.blocks]
        self._sizes = self._blocks[0]  # For what is not a block's.
        self._split = shares.layout.schedule == "zero-bubble"
        self._surge = cache(self._backward_surge)

    def of_rank(self, rank: int) -> Memory:
        shares, state = self._shares, self._between_steps(rank)
        # Offloaded state passes through the update three units at a time.
        shards = sorted(unit.shard for unit in shares.units_of(rank).elements())
        passing = state.offloaded * sum(shards[-3:]) // sum(shards)
        casts = self._cast_weights(rank)
        live, buffers = self._busiest_moment(rank)
        update = (
            0,
            max(passing, muon_costs(shares, rank).working + casts * shares.weights_persistent),
        )
        live, buffers = max((live, buffers + casts), update, key=sum)
        batches = _BATCH_BYTES * shares.tokens * shares.micro_batches
        return replace(state, activations=live + batches, buffers=buffers)

    def at_least(self) -> int:
        """A bound that needs no schedule: the first rank fills the pipeline before any backward."""
        shares = self._shares
        started = min(shares.micro_batches, shares.layout.pipeline)
        return self._between_steps(0).peak + started * sum(map(self._held, shares.stages_of(0)))

    def _cast_weights(self, rank: int) -> int:
        """In FP8, for as long as they are gathered."""
        shares = self._shares
        sizes = [shares.cast_weight_bytes(block) for block in shares.blocks_of(rank)]
        return sum(sizes) if shares.weights_persistent else max(sizes, default=0) // 2

    def _between_steps(self, rank: int) -> Memory:
        shares, zero = self._shares, self._shares.layout.zero
        units = shares.units_of(rank)
        whole = sum(unit.whole * count for unit, count in units.items())
        shard = sum(unit.shard * count for unit, count in units.items())
        weights = shares.element * (whole if shares.weights_persistent else shard)
        if frozen := [(unit, count) for unit, count in units.items() if not unit.trainable]:
            whole -= sum(unit.whole * count for unit, count in frozen)
            shard -= sum(unit.shard * count for unit, count in frozen)
        optimizer = sum(shares.optimizer_bytes(unit) * count for unit, count in units.items())
        return Memory(
            weights=0 if zero.offload_param else weights,
            gradients=shares.grad_element * (whole if shares.gradients_persistent else shard),
            optimizer=0 if zero.offload_optimizer else optimizer,
            activations=0,
            buffers=0,
            offloaded=weights * zero.offload_param + optimizer * zero.offload_optimizer,
        )

    def _busiest_moment(self, rank: int) -> tuple[int, int]:
        """The activations and the buffers, when together they are most."""
        shares = self._shares
        schedule, count = shares.short_schedule()
        stages = dict(list(enumerate(shares.stages))[rank :: shares.layout.pipeline])
        held = {number: self._held(stage) for number, stage in stages.items()}
        put_off = {
            number: self._split * sum(self._blocks[kind].deferred for kind in stage.blocks)
            for number, stage in stages.items()
        }
        # Messages: one that is arriving, and the last one to each neighbour.
        live = 3 * shares.activation if shares.layout.pipeline > 1 else 0
        highest: dict[tuple[int, bool, bool], int] = {}
        for action in schedule[rank]:
            deferred = put_off[action.stage]
            if action.kind is Pass.FORWARD:
                live += held[action.stage]
            elif action.kind is Pass.WEIGHTS:
                live -= deferred
            else:
                key = action.stage, not highest, action.micro == count - 1
                highest[key] = max(live, highest.get(key, 0))
                live += deferred - held[action.stage]
        surges = ((live, self._surge(stages[s], *when)) for (s, *when), live in highest.items())
        return max(((live + more, buffers) for live, (more, buffers) in surges), key=sum)

    def _held(self, stage: StageShape) -> int:
        """What a stage's forward leaves for its backward."""
        recomputed, run = self._shares.recomputed(stage)
        keeps_output = stage.last or recomputed < len(stage.blocks)
        kept = (keeps_output + -(-recomputed // run)) * self._shares.activation
        saved = sum(self._blocks[kind].saved for kind in stage.blocks[recomputed:])
        return kept + saved + self._sizes.context + self._sizes.embedding * stage.first

    def _backward_surge(self, stage: StageShape, first: bool, final: bool) -> tuple[int, int]:
        """The activations and buffers that a stage's backward adds, at its fullest."""
        shares, sizes, layers = self._shares, self._sizes, self._shares.layers
        recomputed, run = shares.recomputed(stage)
        # For each layer: its units, the change of the activations before it and after it, and
        # what it needs meanwhile.
        steps: list[tuple[Units, int, int, int]] = []
        if stage.last:
            steps.append((layers.output, 0, 0, sizes.output))
        for block, kind in reversed(list(enumerate(stage.blocks))):
            own, replayed = self._blocks[kind], 0
            if block < recomputed and (block + 1 == recomputed or (block + 1) % run == 0):
                segment = stage.blocks[block - block % run : block + 1]
                replayed = sum(self._blocks[other].saved for other in segment) - shares.activation
            left = own.deferred * self._split
            working = max(own.working, (left - own.saved) + own.working // 2)
            steps.append((layers.blocks[kind].units, replayed, left - own.saved, working))
        if stage.first:
            steps.append(
                (layers.embedding, 0, 0, shares.whole_activation * (1 + 4 // shares.element))
            )

        # A tied table's gradient stays open from one end of a single stage to the other.
        shared = set(layers.embedding) & set(layers.output) if stage.first and stage.last else set()
        reduces = final or not shares.gradients_persistent
        on_wire: deque[UnitSize] = deque(maxlen=_PERSISTENT_SCATTERS)
        if not shares.gradients_persistent and not first:
            on_wire.extend(steps[-1][0])  # From the backward before.
        live, moments = 0, []
        for index, (units, before, after, working) in enumerate(steps):
            following = steps[min(index + 1, len(steps) - 1)][0]
            gathered = self._gathered(units, following)
            if shares.bit_exact:  # A sample's gradient in fp32, until it is rounded.
                working += 4 * sum(unit.whole for unit in units if unit.trainable)
            live += before
            moments.append((live + working, gathered + self._on_loan({*units, *shared}, on_wire)))
            live += after
            if not shares.gradients_persistent:  # Only one layer's are in flight.
                on_wire.clear()
            if reduces:
                on_wire.extend(u for u in units if u not in shared or units is layers.embedding)
        moments.append((live, gathered + self._on_loan(set(), on_wire)))
        return max(moments, key=sum)

    def _gathered(self, units: Units, following: Units) -> int:
        """At stage 3: the weights that a layer reads, and those that are fetched meanwhile."""
        shares = self._shares
        if shares.weights_persistent:
            return 0
        reads = units if units is not shares.layers.embedding else ()
        ahead = following if shares.layout.zero.overlap else ()
        # A unit with one shard is its own whole, unless that is offloaded.
        offloaded = shares.layout.zero.offload_param
        return shares.element * sum(
            u.whole for u in (*reads, *ahead) if offloaded or u.shard < u.whole
        )

    def _on_loan(self, open_units: set[UnitSize], on_wire: deque[UnitSize]) -> int:
        """Whole gradients above stage 1, and on the CPU the slices that a rank receives."""
        shares = self._shares
        sent = on_wire if shares.layout.zero.overlap else ()
        whole = (
            0
            if shares.gradients_persistent
            else sum(u.whole for u in (*open_units, *sent) if u.trainable and u.shard < u.whole)
        )
        received = shares.cpu * sum(unit.whole - unit.shard for unit in sent)
        return shares.grad_element * (whole + received)
