"""A decoder-only language model: the pipeline stages of it that one rank holds.

    tokens -> Embedding -> TransformerBlock x num_layers -> LMHead -> loss

Between layers, an activation is [tokens, hidden], with a micro-batch's samples end to end.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from megazero.config.layout import LayoutConfig
from megazero.config.model import ModelConfig
from megazero.config.run import RunConfig
from megazero.context_parallel.context import ContextParallel
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.expert_parallel.context import ExpertParallel
from megazero.kernels.interface import Kernels
from megazero.models.after_step import AfterStep
from megazero.models.assembly import EMBEDDING, is_built_in, make_layer
from megazero.models.balancing import METRICS, Balancing, load_metric_names, sum_loads
from megazero.models.checks import CheckedForward, check_shapes, check_tie
from megazero.models.context import BuildContext, ForwardContext, Seeds
from megazero.models.cost import block_flops, output_flops
from megazero.models.reporting import AuxLoss, UnmaskedLoss
from megazero.models.rotary import rotary_table
from megazero.models.spec import ModelSpec
from megazero.pipeline.batch import MicroBatch
from megazero.pipeline.layers import Layer
from megazero.pipeline.partition import balance
from megazero.sharding.boxes import LocalChunk
from megazero.sharding.initialization import initialize
from megazero.sharding.randomness import derive, mix
from megazero.tensor_parallel.context import TensorParallel

_NO_SEEDS = Seeds()


def stage_blocks(config: ModelConfig, layout: LayoutConfig, seq_length: int) -> list[range]:
    """The blocks of each pipeline stage."""
    output_cost = output_flops(config) / block_flops(config, seq_length)
    return balance(config.num_layers, layout.pipeline * layout.chunks, output_cost)


def build_context(
    config: RunConfig, topology: Topology, kernels: Kernels, overlap_rounds: int = 0
) -> BuildContext:
    layout, dtype = config.layout, getattr(torch, config.precision.dtype)
    parallel = TensorParallel(
        topology.tensor,
        layout.sequence_parallel,
        dtype,
        topology.device,
        layout.zero.overlap,
        overlap_rounds,
    )
    selective = layout.recompute.granularity == "selective"
    return BuildContext(
        config.model,
        parallel,
        kernels,
        topology.loss,
        selective,
        layout.vocab_multiple,
        context_parallel=ContextParallel(
            topology.context, layout.context_kind, layout.zero.overlap
        ),
        expert_parallel=_expert_parallel(config, topology),
        losses_by_layer=config.logging.losses_by_layer,
        fp8=config.precision.fp8,
        weights_stay=layout.zero.stage < 3,
        optimizer=config.optimizer,
    )


def _expert_parallel(config: RunConfig, topology: Topology) -> ExpertParallel:
    layout, sample_group = config.layout, topology.context
    if config.model.num_experts and layout.sequence_parallel:
        sample_group = topology.flatten("sample", ["tensor", "context"])
    return ExpertParallel(topology.expert, sample_group, layout.split_experts, layout.zero.overlap)


def own_stages(config: RunConfig, topology: Topology) -> dict[int, range]:
    """The indices of this rank's layers, by stage. The embedding's is -1."""
    stages = stage_blocks(config.model, config.layout, config.data.seq_length)
    stages[0] = range(EMBEDDING, stages[0].stop)
    stages[-1] = range(stages[-1].start, stages[-1].stop + 1)
    return dict(list(enumerate(stages))[topology.pipeline.rank :: topology.pipeline.size])


class Decoder:
    """Building it allocates no weights: the engine gives each parameter its memory."""

    def __init__(
        self,
        spec: ModelSpec,
        build: BuildContext,
        stages: Mapping[int, range],
        *,
        seq_length: int,
        seed: int = 0,
    ) -> None:
        self.config, self.parallel, self._build = build.config, build.parallel, build
        self._numbers, self._seed = stages, seed
        self.initial_values: dict[str, Tensor] = {}  # Of plain parameters, as they were made.
        ends = self._tied_ends(spec, build)
        self.stages = {
            stage: [ends.get(number) or self._layer(spec, build, number) for number in numbers]
            for stage, numbers in stages.items()
        }
        self._layers = [layer for layers in self.stages.values() for layer in layers]
        modules = [module for layer in self._layers for module in layer.module.modules()]
        self.metric_names = [module.name for module in modules if isinstance(module, AuxLoss)]
        own = (x.name for x in modules if isinstance(x, AuxLoss) and type(x) is not UnmaskedLoss)
        if self.config.num_experts and (taken := set(own).intersection(METRICS)):
            raise UsageError(f"{min(taken)} is a metric of the experts; give yours another name")
        self._balancing = [module for module in modules if isinstance(module, Balancing)]
        self.metric_names += load_metric_names(self._balancing)
        self.after_step = AfterStep(self._layers)
        self.set_length(seq_length)

    def set_length(self, length: int) -> None:
        """Make the rotary table, and a second if windowed layers have a base of their own."""
        config, self._rotary = self.config, {}
        if config.positions == "rope":
            for own_base in dict.fromkeys([None, config.window_rotary_base]):
                base, scaling = (
                    (own_base, None) if own_base else (config.rotary_base, config.rope_scaling)
                )
                tables = rotary_table(config.rotary_size, base, scaling, length)
                self._rotary[own_base] = [table.to(self.parallel.device) for table in tables]

    def initialize(self, chunk: LocalChunk) -> None:
        """Fill a part of a parameter with its initial values."""
        if chunk.spec.init is None:
            chunk.view.copy_(self.initial_values[chunk.spec.name][chunk.box.slices])
        else:
            initialize(chunk, self._seed)

    def compile(self) -> None:
        # Experts run between graphs, and so do the collectives of these kinds of attention.
        latent = self.config.latent_attention and self.parallel.group.size > 1
        breaks = self.config.num_experts or latent or self._build.context_parallel.group.size > 1
        for layer in self._layers:
            if layer.kind == "block":
                # A user's block may have code that cannot be traced, which then runs eagerly.
                owner = layer.forward if isinstance(layer.forward, CheckedForward) else layer
                whole = owner is layer
                call = layer.module.forward if whole else layer.module  # Only this runs its hooks.
                owner.forward = torch.compile(call, fullgraph=whole and not breaks, dynamic=False)

    def step_metrics(self) -> dict[str, Tensor]:
        return sum_loads(self._balancing, self._build) if self._balancing else {}

    def activation_buffer(self, batch: MicroBatch) -> Tensor:
        parallel = self.parallel
        shape = batch.tokens.numel() // parallel.token_slices, self.config.hidden_size
        return torch.empty(shape, dtype=parallel.dtype, device=parallel.device)

    def contexts(
        self, batch: MicroBatch, stage: int, training: bool
    ) -> dict[Layer, ForwardContext]:
        config, numbers, places = self.config, self._numbers[stage], batch.positions
        rotary = {base: (cos[places], sin[places]) for base, (cos, sin) in self._rotary.items()}
        drops = training and (config.hidden_dropout or config.attention_dropout)
        seeds = self._seeds(batch, numbers) if drops else {}
        if training and config.lora_dropout:
            adapters = derive(mix(batch.seeds)[:, None], batch.token_indices).flatten()
            seeds = {n: seeds.get(n, _NO_SEEDS)._replace(adapters=adapters) for n in numbers}
        own_base = config.window_rotary_base
        return {
            layer: ForwardContext(
                batch,
                training,
                self.parallel,
                rotary.get(own_base if own_base and config.window_of(number) else None),
                seeds.get(number, _NO_SEEDS),
            )
            for layer, number in zip(self.stages[stage], numbers, strict=True)
        }

    def _tied_ends(self, spec: ModelSpec, build: BuildContext) -> dict[int, Layer]:
        """A user's end may freeze or initialise the tied table, so a rank with one makes both."""
        ends = (EMBEDDING, self.config.num_layers)
        held = any(end in numbers for numbers in self._numbers.values() for end in ends)
        if not (held and self.config.tied_embeddings and (spec.embedding or spec.head)):
            return {}
        layers = {number: self._layer(spec, build, number) for number in ends}
        check_tie(*layers.values())
        return layers

    def _layer(self, spec: ModelSpec, build: BuildContext, number: int) -> Layer:
        layer, initial = make_layer(spec, build, number, self._seed)
        self.initial_values |= initial
        if not is_built_in(spec, number, build.config.num_layers):
            check_shapes(layer, spec, build, number)
            layer.forward = CheckedForward(layer, build)
        return layer

    def _seeds(self, batch: MicroBatch, numbers: range) -> dict[int, Seeds]:
        """Hashes of (sample, layer, site, head or position), for a whole stage in a few kernels."""
        config, group = self.config, self.parallel.group
        numbers = range(numbers.start, min(numbers.stop, config.num_layers))  # The head has none.

        def count(start: int, stop: int) -> Tensor:
            return torch.arange(start, stop, dtype=torch.int32, device=batch.seeds.device)

        sites = count(3 * numbers.start, 3 * numbers.stop).view(-1, 3, 1, 1)
        bases = derive(batch.seeds[:, None], sites)  # [layer, site, sample, 1]
        own = config.num_heads // group.size
        heads = derive(bases[:, 0], count(group.rank * own, (group.rank + 1) * own))
        rows = derive(bases[:, 1:], batch.token_indices[0]).flatten(2)
        return {
            number: Seeds(
                heads[index] if config.attention_dropout else None,
                *(self.parallel.own_tokens(site) for site in rows[index] if config.hidden_dropout),
            )
            for index, number in enumerate(numbers)
        }
