"""Whether a layout can run a model, and the nearest one that can."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from megazero.config import bit_exact
from megazero.config.axes import AXES, order_problem
from megazero.config.experts import router_problems
from megazero.config.flag import spelled
from megazero.config.fp8 import fp8_problems
from megazero.config.layout import LayoutConfig
from megazero.config.model import ModelConfig
from megazero.config.optimization import BatchSchedule, PrecisionConfig
from megazero.config.run import RunConfig
from megazero.config.values import listing
from megazero.models.spec import DECODER, ModelSpec

_FLAGS = {axis.name: axis.flag for axis in AXES}
_TENSOR, _CONTEXT, _PIPELINE = _FLAGS["tensor"], _FLAGS["context"], _FLAGS["pipeline"]
_PLAIN = PrecisionConfig()


def check_run(config: RunConfig, world_size: int | None = None) -> list[str]:
    return check_layout(
        config.model,
        config.layout,
        seq_length=config.data.seq_length,
        batch=config.training.batch,
        world_size=world_size,
        spec=config.plugins.spec,
        precision=config.precision,
    )


def check_layout(
    model: ModelConfig,
    layout: LayoutConfig,
    *,
    seq_length: int,
    batch: BatchSchedule,
    world_size: int | None = None,
    spec: ModelSpec = DECODER,
    precision: PrecisionConfig = _PLAIN,
) -> list[str]:
    """Every problem. The last one ends with a nearby layout for this world, if one works.

    `world_size` is the number of ranks, where that may differ from the layout's.
    """
    world, fp8 = world_size or layout.world_size, precision.fp8

    def splitting_problems(candidate: LayoutConfig) -> Iterator[str]:
        yield from _tensor_problems(model, candidate, seq_length)
        yield from fp8_problems(fp8, model, candidate, seq_length) if fp8 else ()
        yield from spec.check_layout(model, candidate) if spec.check_layout else ()

    def exact_problems(candidate: LayoutConfig) -> Iterator[str]:
        slices = precision.bit_exact_slices or candidate.tensor
        problems = list(bit_exact.layout_problems(candidate, slices, seq_length))
        yield from problems
        if not problems and not any(splitting_problems(candidate)):
            sliced = bit_exact.exact_layout(replace(candidate, tensor=slices))
            for problem in splitting_problems(sliced):
                yield (
                    f"--bit-exact computes as --micro-batch-size 1 and {_TENSOR} {slices} would "
                    f"(--bit-exact-slices sets that size): {problem}"
                )

    def problems_of(candidate: LayoutConfig) -> Iterator[str]:
        if candidate.world_size != world:
            yield _world_problem(candidate, world)
        yield from splitting_problems(candidate)
        yield from _context_problems(model, candidate, seq_length, spec)
        yield from _pipeline_problems(model, candidate)
        yield from exact_problems(candidate) if precision.bit_exact else ()
        if candidate.world_size == world:
            yield from _batch_problems(candidate, batch)
            yield from _zero_problems(candidate)
            yield from _expert_problems(model, candidate)

    problems = list(problems_of(layout))
    if problems:
        # FP8 needs whole blocks of tokens, which may take a larger micro-batch.
        unit = fp8.block // math.gcd(fp8.block, seq_length) if fp8 else 1
        wanted = replace(layout, micro_batch_size=-(-layout.micro_batch_size // unit) * unit)
        candidates = sorted(_candidates(model, wanted, batch, world), key=_distance_from(layout))
        nearby = next((c for c in candidates if next(problems_of(c), None) is None), None)
        if nearby:
            ranks = "1 rank" if world == 1 else f"{world} ranks"
            flags = _flags(nearby, layout, seq_length)
            problems[-1] += f"\nA layout that works on {ranks}: {flags}"
    inexact = bit_exact.model_problems(model) if precision.bit_exact else ()
    return [*_fixed_problems(model, layout.order, seq_length), *inexact, *problems]


def _fixed_problems(model: ModelConfig, order: str, seq_length: int) -> Iterator[str]:
    """Those that no choice of sizes mends."""
    if model.num_heads % model.num_kv_heads:
        yield (
            f"--num-attention-heads {model.num_heads} is not divisible by --num-query-groups "
            f"{model.num_kv_heads}; use {listing(divisors(model.num_heads), 'or')} groups"
        )
    if seq_length > model.max_positions:
        yield (
            f"--seq-length {seq_length} is more than the model's {model.max_positions} positions "
            f"(--max-position-embeddings); use at most {model.max_positions}"
        )
    yield from router_problems(model)
    if model.latent_attention:
        if model.positions != "rope" or model.rotary_size % 2:
            yield (
                "--multi-latent-attention needs --position-embedding-type rope or yarn, and an "
                "even --qk-pos-emb-head-dim"
            )
    elif model.positions == "rope" and (model.rotary_size % 2 or not model.rotary_size):
        yield (
            f"--rotary-percent {model.rotary_percent} of a head of {model.head_size} channels is "
            f"{model.rotary_size}, but channels are rotated in pairs; change it or --kv-channels"
        )
    if problem := order_problem(order):
        yield f"--order {order} {problem}"


def _world_problem(layout: LayoutConfig, world: int) -> str:
    sizes = f"{_TENSOR} {layout.tensor} x {_PIPELINE} {layout.pipeline}"
    sizes += f" x {_CONTEXT} {layout.context}" if layout.context > 1 else ""
    ranks = layout.world_size // layout.data
    if world % ranks:
        return (
            f"the world size {world} is not divisible by {sizes} = {ranks}; "
            f"start a multiple of {ranks} ranks"
        )
    return (
        f"{sizes} x --data-parallel-size {layout.data} = {layout.world_size}, but the world size "
        f"is {world}; start {layout.world_size} ranks, or leave the data-parallel size out"
    )


def _tensor_problems(model: ModelConfig, layout: LayoutConfig, seq_length: int) -> Iterator[str]:
    tensor, kv_heads = f"{_TENSOR} {layout.tensor}", model.num_kv_heads
    rules: dict[str, Callable[[int], bool]] = {
        f"--num-attention-heads {model.num_heads} is not divisible by {tensor}": (
            lambda size: model.num_heads % size == 0
        ),
        f"--num-query-groups {kv_heads} neither divides nor is divisible by {tensor}": (
            lambda size: kv_heads == model.num_heads or not kv_heads % size or not size % kv_heads
        ),
        f"--ffn-hidden-size {model.ffn_hidden_size} is not divisible by {tensor}": (
            lambda size: model.ffn_hidden_size % size == 0
        ),
        f"--moe-ffn-hidden-size {model.expert_ffn_size} is not divisible by {tensor}": (
            lambda size: not layout.split_experts or model.expert_ffn_size % size == 0
        ),
        f"the shared expert's width {model.shared_expert_size} is not divisible by {tensor}": (
            lambda size: (model.shared_expert_size or 0) % size == 0
        ),
        f"the vocabulary of {model.vocab_size} is smaller than {tensor}": (
            lambda size: not 0 < model.vocab_size < size
        ),
    }
    for problem, holds in rules.items():
        if not holds(layout.tensor):
            sizes = (s for s in divisors(model.num_heads) if all(r(s) for r in rules.values()))
            yield f"{problem}; use {listing(sizes, 'or')}"
    tokens = layout.micro_batch_size * layout.own_length(seq_length)
    if layout.sequence_parallel and tokens % layout.tensor:
        yield (
            f"--sequence-parallel splits --micro-batch-size {layout.micro_batch_size} x "
            f"--seq-length {seq_length} tokens, which is not divisible by {tensor}; "
            f"make it a multiple of {layout.tensor}, or leave the flag out"
        )


def _context_problems(
    model: ModelConfig, layout: LayoutConfig, seq_length: int, spec: ModelSpec
) -> Iterator[str]:
    context, heads = f"{_CONTEXT} {layout.context}", model.num_heads // layout.tensor
    if layout.context_kind == "a2a" and heads % layout.context:
        yield (
            f"--cp-comm-type a2a cannot divide a tensor-parallel rank's {heads} heads by "
            f"{context}; use all_gather, which has no such limit"
        )
    # A user's layer might count the padding among its tokens.
    if (
        spec.has_own_layers
        and (padded := layout.own_length(seq_length) * layout.context) > seq_length
    ):
        yield (
            f"--seq-length {seq_length} does not divide evenly under {context}, and a model's own "
            f"layers get no padding; use {padded}"
        )


def _pipeline_problems(model: ModelConfig, layout: LayoutConfig) -> Iterator[str]:
    layers, pipeline = model.num_layers, f"{_PIPELINE} {layout.pipeline}"
    counted = f"--num-layers {layers}"
    if layout.extra_layers:
        counted += f", plus {layout.extra_layers} for the embedding or the loss,"
        layers += layout.extra_layers
    if layers < layout.pipeline:
        yield f"{counted} is less than {pipeline}; use at most {layers} stages"
    elif layers < layout.pipeline * layout.chunks:
        most = layers // layout.pipeline
        advice = f"at most {most} chunks" if most > 1 else "--pipeline-schedule 1f1b"
        chunks = f"{layout.chunks} interleaved chunks"
        yield f"{counted} is less than {pipeline} x {chunks}; use {advice}"
    if layout.chunks > 1 and (layout.schedule != "interleaved" or layout.pipeline == 1):
        yield (
            f"{layout.chunks} chunks per stage need --pipeline-schedule interleaved and more than "
            f"one stage, not {layout.schedule} with {pipeline}"
        )


def _batch_problems(layout: LayoutConfig, batch: BatchSchedule) -> Iterator[str]:
    if batch.epoch:  # Its steps may be short anyway, and rows without a sample fill them up.
        return
    sizes = [size for _, size in batch.steps]
    unit = layout.micro_batch_size * layout.data
    misfit = next((size for size in sizes if size % unit), None)
    if misfit is None:
        return
    below = misfit // unit * unit
    advice = f"a global batch of {listing(filter(None, (below, below + unit)), 'or')}"
    if math.gcd(*sizes) % layout.data == 0:
        advice += (
            f", or a micro-batch of {listing(divisors(math.gcd(*sizes) // layout.data), 'or')}"
        )
    name = "--global-batch-size" if len(sizes) == 1 else "the scheduled global batch size"
    yield (
        f"{name} {misfit} is not divisible by --micro-batch-size {layout.micro_batch_size} x "
        f"data-parallel size {layout.data} = {unit}; use {advice}"
    )


def zero_ranks(size: int, context: int) -> str:
    return f"the data-parallel size{f' x {_CONTEXT} =' if context > 1 else ''} {size}"


def _zero_problems(layout: LayoutConfig) -> Iterator[str]:
    zero, size = layout.zero, layout.zero_size
    if zero.shard_size and size % zero.shard_size:
        yield (
            f"--zero-shard-size {zero.shard_size} does not divide "
            f"{zero_ranks(size, layout.context)}; use {listing(divisors(size), 'or')}"
        )
    if zero.stage == 0 and zero.shard_size:
        yield "--zero-shard-size needs --zero-stage 1, 2 or 3, not 0"
    if zero.stage == 0 and zero.offload_optimizer:
        yield "--offload-optimizer needs --zero-stage 1, 2 or 3, not 0"
    if zero.stage < 3 and zero.offload_param:
        yield f"--offload-param needs --zero-stage 3, not {zero.stage}"


def _expert_problems(model: ModelConfig, layout: LayoutConfig) -> Iterator[str]:
    experts, ranks = model.num_experts or 1, layout.zero_size
    if experts % layout.expert or ranks % layout.expert:
        yield (
            f"--expert-model-parallel-size {layout.expert} must divide both --num-experts "
            f"{experts} and {zero_ranks(ranks, layout.context)}, out of which its ranks are cut "
            f"(never out of the tensor-parallel ones); "
            f"use {listing(divisors(math.gcd(experts, ranks)), 'or')}"
        )


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _candidates(
    model: ModelConfig, layout: LayoutConfig, batch: BatchSchedule, world: int
) -> Iterator[LayoutConfig]:
    """Each grid on this world, with the other settings bent no further than it takes."""
    zero, batch_unit = layout.zero, math.gcd(*(size for _, size in batch.steps))
    if batch.epoch:
        batch_unit = world * layout.micro_batch_size
    interleaved, layers = layout.schedule == "interleaved", model.num_layers + layout.extra_layers
    context = math.gcd(world, layout.context)
    heads_divide = layout.context_kind == "a2a" and context > 1
    for data in divisors(math.gcd(world // context, batch_unit)):
        micro = max(m for m in divisors(batch_unit // data) if m <= layout.micro_batch_size)
        shards = zero.shard_size and max(
            s for s in divisors(data * context) if s <= zero.shard_size
        )
        for tensor in divisors(math.gcd(world // context // data, model.num_heads)):
            pipeline = world // context // data // tensor
            a2a = heads_divide and model.num_heads // tensor % context == 0
            fits = pipeline == layout.pipeline > 1 and layers >= pipeline * layout.chunks
            chunks = layout.chunks if fits and interleaved else 1
            for sequence_parallel in {layout.sequence_parallel and tensor > 1, False}:
                yield replace(
                    layout,
                    tensor=tensor,
                    pipeline=pipeline,
                    data=data,
                    context=context,
                    context_kind="a2a" if a2a else "all_gather",
                    expert=math.gcd(layout.expert, model.num_experts or 1, data * context),
                    micro_batch_size=micro,
                    sequence_parallel=sequence_parallel,
                    schedule="1f1b" if interleaved and chunks == 1 else layout.schedule,
                    chunks=chunks,
                    zero=replace(zero, stage=max(zero.stage, zero.least_stage), shard_size=shards),
                )


def _distance_from(layout: LayoutConfig) -> Callable[[LayoutConfig], tuple[float, int, bool]]:
    def distance(other: LayoutConfig) -> tuple[float, int, bool]:
        ratios = (other.tensor / layout.tensor, other.pipeline / layout.pipeline)
        # Between equals, the one with more replicas communicates least.
        far = round(sum(abs(math.log(ratio)) for ratio in ratios), 9)
        return far, -other.data, not other.sequence_parallel

    return distance


def _flags(layout: LayoutConfig, original: LayoutConfig, seq_length: int) -> str:
    """Flags that give `layout` when they are added to those of `original`."""
    flags: dict[str, object] = {
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
        "data_parallel_size": layout.data,
        "micro_batch_size": layout.micro_batch_size,
    }
    if layout.context != original.context:
        flags["context_parallel_size"] = layout.context
    if layout.context_kind != original.context_kind:
        flags["cp_comm_type"] = layout.context_kind
    if layout.expert != original.expert:
        flags["expert_model_parallel_size"] = layout.expert
    # A flag that was dropped on an axis of size 1 comes back when that axis grows.
    may_split = original.sequence_parallel or original.tensor == 1
    if may_split and layout.context == 1 and layout.micro_batch_size * seq_length % layout.tensor:
        flags["sequence_parallel"] = False
    if layout.context > 1 and original.sequence_parallel > layout.sequence_parallel:
        flags["sequence_parallel"] = False
    if layout.schedule != original.schedule or original.pipeline == 1 < layout.pipeline:
        flags["pipeline_schedule"] = layout.schedule
    if layout.zero.stage != original.zero.stage:
        flags["zero_stage"] = layout.zero.stage
    if layout.zero.shard_size != original.zero.shard_size:
        flags["zero_shard_size"] = layout.zero.shard_size
    return " ".join(map(spelled, flags.items()))
