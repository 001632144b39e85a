"""How long a layer takes on one rank: its kernels, its tensor-parallel collectives and the host."""

from dataclasses import replace
from typing import NamedTuple

from megazero.config.axes import experts_vary_first
from megazero.config.layout import RecomputeConfig
from megazero.distributed.grid import RankGrid
from megazero.models.cost import keys_seen
from megazero.planning.cluster import Cluster
from megazero.planning.context_costs import context_costs
from megazero.planning.expert_costs import expert_costs
from megazero.planning.shares import Block, Linear, Matrix, Shares
from megazero.planning.tracing import Costs
from megazero.tensor_parallel.loss import chunk_tokens

_ATTENTION_RATE = 0.6  # As a share of a large matmul's.
_FP8_RATE = 1.7  # The same. The data sheets say 2, and scales by blocks cost some of that.
_INTERFERENCE = 0.1  # The share of hidden communication that compute still pays for.
# The host's work, in calls of a PyTorch operator: one stands for about 14 of the Python calls that
# benchmarks/block_costs.py counts.
FORWARD_CALLS, BACKWARD_CALLS = 35, 45  # A block on one rank.
_COLLECTIVE_CALLS = 5
_ROUND_CALLS = 14  # A round of a cut collective: its messages, and its piece of the matmul.
_GROUP_CALLS = 25  # A group of heads under context parallelism: its messages and its kernels.
_EXPERT_CALLS = 6  # Its matmuls, where the experts are a loop.
_FP8_CALLS = 15  # A linear's casts, with their buffers.
_SYNC_CALLS = 10  # From the host's read of the experts' counts until the GPU has work again.
_ZERO_CALLS = 15  # A block's gather or reduction, with the views of its parameters.


class Passes(NamedTuple):
    """Seconds. `weights` is the part of backward that the zero-bubble schedule puts off."""

    forward: float
    backward: float
    weights: float = 0.0


class LayerTimes:
    def __init__(self, shares: Shares, cluster: Cluster) -> None:
        self._shares, self._cluster = shares, cluster
        layout = shares.layout
        self._stride = RankGrid.ordered(layout.order, **layout.sizes).stride
        self._tensor = cluster.link(layout.tensor, self._stride("tensor"))
        # Unlike a ring, a message that leaves its node has only its sender's network card.
        self._messages = cluster.link(layout.tensor, self._stride("tensor"), ring=False)
        ring = layout.context_kind == "all_gather"
        self._context = cluster.link(layout.context, self._stride("context"), ring=ring)
        # The distance between ranks with the same dense parameters, other experts, and the same.
        self._nearest = min(map(self._stride, ["data", *["context"] * (layout.context > 1)]))
        apart = (
            (1, layout.expert)
            if experts_vary_first(layout.order)
            else (layout.zero_size // layout.expert, 1)
        )
        self._experts = cluster.all_to_all(layout.expert, self._nearest * apart[0])
        self._same_experts = max(
            1, self._nearest * apart[1] // (1 if layout.split_experts else layout.tensor)
        )
        self._overlaps = layout.zero.overlap and not cluster.cpu
        # A search asks about many schedules and recomputations, of which a block feels only two.
        feels = layout.schedule == "zero-bubble", layout.recompute.granularity == "selective"
        key = (
            cluster,
            feels,
            replace(layout, schedule="1f1b", chunks=1, recompute=RecomputeConfig()),
        )
        if key not in shares.block_times:
            shares.block_times[key] = list(map(self._fastest_block, shares.layers.blocks))
        self._blocks: list[Passes] = shares.block_times[key]  # By kind.

    def _fastest_block(self, block: Block) -> Passes:
        """As the trainer chooses how to cut the matmuls: by the clock, if it has GPUs."""
        shares, in_fp8 = self._shares, bool(self._shares.fp8_bytes(block.number))
        uncut = shares.bit_exact or (in_fp8 and not shares.sends_fp8)
        options = [0] if uncut else shares.layout.overlap_rounds
        if shares.cpu or shares.config.runtime.deterministic:
            options = options[:1]
        linears = [(x, self._matmuls(x.matrix, shares.tokens, x.adapted)) for x in block.linears]
        if in_fp8:
            linears = [(x, self._fp8_matmuls(x.matrix, plain)) for x, plain in linears]
        compute = self._block_compute(block.number, [passes for _, passes in linears])
        groups = context_costs(shares, None).groups
        calls = shares.extra(block.number).calls + 2 * groups * _GROUP_CALLS
        model, bf16 = shares.config.model, shares.config.precision.dtype == "bfloat16"
        if model.has_experts(block.number) and not (bf16 and self._cluster.grouped_matmul):
            calls += _SYNC_CALLS + _EXPERT_CALLS * (model.num_experts or 0) // shares.layout.expert
        calls += in_fp8 * _FP8_CALLS * len(linears)
        return min(
            (self._block_passes(block.number, compute, linears, n, calls) for n in options), key=sum
        )

    def _block_compute(self, number: int, linears: list[Passes]) -> Passes:
        shares, layers, model = self._shares, self._shares.layers, self._shares.config.model
        tokens, length, extra = shares.tokens, shares.config.data.seq_length, shares.extra(number)
        matmuls = Passes(*map(sum, zip(Passes(0, 0), *linears, strict=True)))
        scores = tokens * layers.out[1] * keys_seen(model.window_of(number), length) + extra.scores
        # Fused kernels skip the half that the causal mask hides. The CPU's blocks are too large to.
        flops = 4 * scores * (2 if shares.cpu else 1)
        attention = flops / (self._cluster.teraflops * 1e12 * _ATTENTION_RATE)
        # The norms and residual sums, the activation, and what attention and rotation move.
        passes = 6 if shares.layout.tensor == 1 and not model.hidden_dropout else 10
        passes += 8 * model.post_norms
        width = layers.up[0] + layers.down[1] + layers.qkv[0] * (1 + (model.positions == "rope"))
        moved = self._moving(passes * shares.activation + tokens * shares.element * width)
        moved *= 1 if shares.fused else 2
        replayed, more = attention if shares.selective else 0, self._traced_seconds(extra)
        context = context_costs(shares, model.window_of(number))
        ahead = self._with_context(attention, context.forward, context.groups)
        back = self._with_context(2.5 * attention + replayed, context.backward, context.groups)
        experts = self._expert_passes(number)
        return Passes(
            matmuls.forward + ahead + moved + more / 3 + experts.forward,
            matmuls.backward + back + 1.5 * moved + more * 2 / 3 + experts.backward,
            matmuls.weights + experts.weights,
        )

    def _expert_passes(self, number: int) -> Passes:
        """What the trace lacks: the traffic of the weights, and the messages that nothing hides."""
        shares, costs = self._shares, expert_costs(self._shares, number)
        if not costs.waves:
            return Passes(0, 0)
        matmuls = costs.flops / (self._cluster.teraflops * 1e12)
        common = self._moving(costs.elements * shares.element) + costs.exchanges * self._exchange()
        forward, backward = common, common
        if costs.sent:
            each = self._experts.send(costs.sent / costs.waves)
            others = (costs.waves - 1) / costs.waves * matmuls
            # Nothing hides the first wave's way there, or in forward the last one's way back.
            forward += 2 * each + self._beyond(2 * (costs.waves - 1) * each, 2 * others)
            forward += self._experts.latency + _SYNC_CALLS * self._cluster.overhead_us * 1e-6
            backward += each + self._beyond((2 * costs.waves - 1) * each, matmuls + 2 * others)
        if shares.config.model.lora_rank:
            return Passes(forward, backward)
        # The trace counted the weights' matmuls with backward.
        adding = self._moving(costs.elements * (8 + 2 * shares.element * bool(costs.product)))
        return Passes(forward, backward - matmuls, matmuls + adding)

    def _with_context(self, attention: float, sent: float, groups: int) -> float:
        """With its messages, which are copied into order at both ends."""
        if not groups:
            return attention
        each = self._context.send(sent / groups)
        return self._beside(attention, each * (groups - 1)) + each + self._moving(4 * sent)

    def _traced_seconds(self, extra: Costs) -> float:
        """Each tensor that is made is written once, and read about once."""
        return extra.flops / (self._cluster.teraflops * 1e12) + self._moving(2 * extra.written)

    def _block_passes(
        self,
        number: int,
        compute: Passes,
        linears: list[tuple[Linear, Passes]],
        rounds: int,
        extra_calls: int,
    ) -> Passes:
        """With the tensor-parallel collectives that the matmuls do not hide, and the host."""
        shares, layout, exchange = self._shares, self._shares.layout, self._exchange()
        sequence, split = layout.sequence_parallel, layout.schedule == "zero-bubble"
        forward, backward, weights = compute
        (plain, kept), gradient = shares.gathered_forms(number), shares.gathered_gradient(number)
        cut = rounds * _ROUND_CALLS or _COLLECTIVE_CALLS * (layout.tensor > 1)
        ahead = FORWARD_CALLS + extra_calls // 2 + _ZERO_CALLS * (not shares.weights_persistent)
        back = (
            BACKWARD_CALLS
            + extra_calls // 2
            + _ZERO_CALLS * (2 - shares.weights_persistent - shares.gradients_persistent)
        )
        hiding = 0.0  # The weight gradient of the row-parallel linear that follows.
        for (matrix, column_parallel, _), own in reversed(linears) if layout.tensor > 1 else ():
            if not column_parallel:
                forward += self._reduction(matrix, own.forward, rounds)
                backward += self._cut(matrix, own.backward, rounds, gradient) if sequence else 0
                ahead, back, hiding = ahead + cut, back + cut * sequence, own.weights
                continue
            if split:
                backward += self._reduction(matrix, own.backward, rounds)
            else:
                backward += self._beyond(exchange * (1 if sequence else 2), own.weights)
            back += cut if split else _COLLECTIVE_CALLS
            if sequence:
                forward += self._cut(matrix, own.forward, rounds, plain)
                # Its input is gathered again for its weight's gradient.
                again = self._exchange(kept)
                weights += self._beyond(again, hiding) if split else 0
                backward += 0 if split else self._beyond(again, own.backward)
                ahead, back = ahead + cut, back + _COLLECTIVE_CALLS
        both = self._with_host(backward + weights, back)
        return Passes(self._with_host(forward, ahead), both - weights, weights)

    def _cut(self, matrix: Matrix, matmul: float, rounds: int, size: float = 1) -> float:
        """What a gather before a matmul adds to it, or a scatter after it.

        The pieces and the rounds form a pipeline, at one end of which are the rank's own tokens.
        """
        if not rounds:
            return self._exchange(size)
        shares, ranks = self._shares, self._shares.layout.tensor
        transfer = self._messages.send(self._messages.sent(size * shares.whole_activation) / rounds)
        piece, sending = matmul * (ranks - 1) / ranks / rounds, transfer * rounds
        exposed = max(matmul, transfer + rounds * piece, sending + piece) - matmul
        rereading = self._moving(rounds * matrix[0] * matrix[1] * shares.element)
        return rereading + self._partly_hidden(sending, exposed)

    def _reduction(self, matrix: Matrix, matmul: float, rounds: int) -> float:
        """What the sum over the ranks adds to the matmul before it."""
        shares = self._shares
        if shares.layout.sequence_parallel:
            summing = self._moving(shares.whole_activation) if rounds else 0
            return self._cut(matrix, matmul, rounds) + summing
        all_reduce, pieces = 2 * self._exchange(), rounds + 1
        exposed = max(all_reduce / pieces, all_reduce - matmul * rounds / pieces)
        rereading = self._moving(rounds * matrix[0] * matrix[1] * shares.element)
        return rereading + self._partly_hidden(all_reduce, exposed)

    def _partly_hidden(self, communication: float, exposed: float) -> float:
        if not self._overlaps:
            return communication
        return exposed + _INTERFERENCE * (communication - exposed)

    def _output(self) -> float:
        shares, table = self._shares, self._shares.layers.table
        size = min(shares.tokens, chunk_tokens("cpu" if shares.cpu else "cuda"))
        # The loss reads the logits, then reads and writes them. PyTorch's takes more passes.
        loss = self._moving(size * table[0] * shares.element * (3 if shares.fused else 6))
        chunk = sum(self._matmuls(table, size)) + loss + self._tensor.gather(0)
        seconds = shares.tokens / size * self._with_host(chunk, BACKWARD_CALLS)
        seconds += self._traced_seconds(shares.extra(shares.config.model.num_layers))
        return self._beside(seconds, 2 * self._exchange())

    def _matmuls(self, matrix: Matrix, tokens: int, adapted: bool = False) -> Passes:
        """A linear layer's three. That of the weights adds to an fp32 gradient."""
        outputs, inputs = matrix
        element, weights = self._shares.element, outputs * inputs
        common = 2 * tokens * weights / (self._cluster.teraflops * 1e12)
        common += self._moving(tokens * (outputs + inputs) * element)
        reading = common + self._moving(weights * element)
        if rank := self._shares.config.model.lora_rank:
            # No gradient for the weight. An adapter's thin matmuls are bound by memory traffic.
            thin = self._moving(tokens * (2 * outputs + inputs + 2 * rank) * element) * adapted
            return Passes(reading + thin, reading + 2 * thin)
        passes = 4 if self._cluster.cpu else 2  # On the CPU it goes by way of a temporary.
        return Passes(reading, reading, common + self._moving(passes * 4 * weights))

    def _fp8_matmuls(self, matrix: Matrix, plain: Passes) -> Passes:
        shares, (outputs, inputs), fp8 = self._shares, matrix, self._shares.config.precision.fp8
        assert fp8 is not None
        gain = 0 if shares.cpu else 1 - 1 / _FP8_RATE
        saved = gain * 2 * shares.tokens * outputs * inputs / (self._cluster.teraflops * 1e12)
        # A cast reads a tensor once for both forms, or once for each. The matmuls read less.
        twice = shares.layout.sequence_parallel and not shares.sends_fp8
        cast = (shares.element + 1) * (1 + twice) - 1
        weight = 0 if shares.weights_persistent else (shares.element + 1) * outputs * inputs
        adding = self._moving(8 * outputs * inputs) - saved
        return Passes(
            plain.forward - saved + self._moving(cast * shares.tokens * inputs + weight),
            plain.backward - saved + self._moving(cast * shares.tokens * outputs + weight),
            plain.weights + adding * fp8.wgrad,
        )

    def _exchange(self, size: float = 1) -> float:
        """A tensor-parallel gather or scatter of `size` activations: half of an all-reduce."""
        return self._tensor.gather(size * self._shares.whole_activation)

    def _moving(self, size: float) -> float:
        return size / (self._cluster.memory_speed * 1e9)

    def _beside(self, compute: float, communication: float) -> float:
        if not self._overlaps:
            return compute + communication
        return max(compute, communication) + _INTERFERENCE * min(compute, communication)

    def _beyond(self, communication: float, compute: float) -> float:
        return self._beside(compute, communication) - compute

    def _with_host(self, seconds: float, calls: int) -> float:
        """A GPU works while Python queues its next kernels."""
        host = calls * self._cluster.overhead_us * 1e-6
        return seconds + host if self._cluster.cpu else max(seconds, host)
