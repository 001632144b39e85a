"""One rank's model and optimizer, and the step that trains them."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import NamedTuple

import torch

from megazero.bit_exact.totals import Fingerprint, GradientTotals
from megazero.config.experts import BALANCING_FIELDS, ExpertConfig
from megazero.config.run import RunConfig
from megazero.distributed.rendezvous import init_distributed
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.kernels.selection.choice import Choice, choose_kernels
from megazero.kernels.selection.workload import Workload
from megazero.models.after_step import StepContext
from megazero.models.balancing import IMBALANCE
from megazero.models.context import BuildContext
from megazero.models.decoder import Decoder, build_context, own_stages
from megazero.optim.learning_rate import learning_rate
from megazero.optim.loss_scaler import LossScaler
from megazero.optim.rules import Hyperparameters
from megazero.pipeline.batch import MicroBatch
from megazero.pipeline.engine import PipelineEngine
from megazero.sharding.boxes import Box, LocalChunk
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import ParamSpec, Segment
from megazero.training.bit_exact import build_exact
from megazero.training.importing import mismatches, open_weights
from megazero.training.machine import peak_memory_bytes, prepare_process, set_deterministic_env
from megazero.training.optimizers import hyperparameters, make_optimizer
from megazero.training.progress import Progress
from megazero.training.tp_overlap import choose_rounds, default_rounds


class Signals(NamedTuple):
    """What a rank has to tell the others. In a report: whether any rank said so."""

    terminated: bool = False
    out_of_time: bool = False
    writing: bool = False  # A checkpoint, in the background.


@dataclass(frozen=True)
class StepReport:
    iteration: int
    consumed_samples: int
    batch_size: int
    loss: float
    grad_norm: float
    learning_rate: float  # The one that this update used.
    next_learning_rate: float
    loss_scale: float
    seconds: float
    peak_memory_bytes: int  # The highest over the ranks.
    signals: Signals = Signals()
    skipped_by_request: bool = False  # By --iterations-to-skip: nothing was computed.
    metrics: Mapping[str, float] = field(default_factory=dict)  # What the layers report.
    fingerprint: Fingerprint | None = None  # Of the gradient, with --bit-exact.

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


def join_job(config: RunConfig) -> Topology:
    layout, timeout = config.layout, timedelta(minutes=config.runtime.timeout_minutes)
    if config.runtime.deterministic:
        set_deterministic_env()
    init_distributed(config.runtime.distributed_backend, timeout=timeout)
    return Topology(order=layout.order, timeout=timeout, expert=layout.expert, **layout.sizes)


def _check_mixtures(config: RunConfig, metric_names: Sequence[str]) -> None:
    """Only the whole model shows whether a user's blocks have any."""
    balanced = any(getattr(config.model, x) != getattr(ExpertConfig, x) for x in BALANCING_FIELDS)
    if (balanced or config.layout.expert > 1) and IMBALANCE not in metric_names:
        raise UsageError(
            "--expert-model-parallel-size and the balancing flags need a "
            "megazero.nn.MixtureOfExperts, and the model's blocks have none"
        )


class Trainer:
    """The weights are zero until `initialize_weights`, or a checkpoint, sets them."""

    def __init__(
        self,
        config: RunConfig,
        topology: Topology,
        kernel_names: Mapping[str, str] | None = None,
        *,
        kernel_choice: Choice | None = None,
    ) -> None:
        """`kernel_names` are the backends that the run has used so far."""
        self.config, self.topology = config, topology
        layout, runtime, seq_length = config.layout, config.runtime, config.data.seq_length
        bit_exact = config.precision.bit_exact
        prepare_process(topology.device, runtime.deterministic, bit_exact)
        dtype = getattr(torch, config.precision.dtype)
        workload = Workload.of(
            config.model,
            dtype=dtype,
            micro_batch_size=layout.micro_batch_size,
            seq_length=seq_length,
            tensor_size=config.slices,
            document_masks=config.data.reset_attention_mask,
            context_size=layout.context,
            has_past=layout.context > 1 and layout.context_kind == "all_gather",
            fp8=config.precision.fp8,
            bit_exact=bit_exact,
        )
        self.kernel_choice = kernel_choice or choose_kernels(
            runtime.kernel_backend,
            workload,
            topology.device,
            deterministic=runtime.deterministic,
            group=topology.world,
            previous=kernel_names,
        )
        rounds = default_rounds(config, topology)
        if kernel_choice is None:
            rounds, self.kernel_choice = choose_rounds(
                config, topology, self.kernel_choice, kernel_names or {}
            )
        kernels = self.kernel_choice.kernels
        build = build_context(config, topology, kernels, rounds)
        self.engine: PipelineEngine
        self._totals: GradientTotals | None = None
        if bit_exact:
            self.model, self.engine = build_exact(
                config, topology, build, self._decoder, self._batch_size
            )
            self._totals = self.engine.totals
        else:
            self.model = self._decoder(build)
            if runtime.compile:
                self.model.compile()
            self.engine = PipelineEngine(self.model, topology, layout)
        if config.plugins.spec.block:
            _check_mixtures(config, self.engine.metric_names)
        self.optimizer = make_optimizer(config.optimizer, self.engine.state, kernels, self._totals)
        self.scaler = LossScaler(config.precision.loss_scale)
        self.progress = Progress()

    def parameter_specs(self) -> list[ParamSpec]:
        """Collective. The whole model's, with their names, shapes and segments alone."""
        own = {
            spec.name: (spec.shape, [(segment.name, segment.length) for segment in spec.segments])
            for spec in (s.spec for layer in self.engine.layers for s in layer.sharded_params)
        }
        return [
            ParamSpec(name, tuple(shape), segments=tuple(Segment(*each) for each in segments))
            for name, (shape, segments) in self.engine.state.gather_by_name(own).items()
        ]

    def parameter_count(self) -> int:
        """Collective."""
        return sum(math.prod(spec.shape) for spec in self.parameter_specs())

    def initialize_weights(self) -> list[str]:
        """Collective. Gives notices."""
        source, notices = self.config.training.init_from_hf, []
        weights = open_weights(source, self.config.plugins.spec) if source else None
        if source and weights:
            shapes = {name: buffer.shape for name, buffer in self.engine.buffers().items()}
            buffers = self.engine.state.gather_by_name(shapes).items()
            named = [ParamSpec(name, tuple(shape)) for name, shape in buffers]
            specs = [*self.parameter_specs(), *filter(weights.knows_buffer, named)]
            notices = mismatches(weights, specs, source)

        def fill(chunk: LocalChunk) -> None:
            (weights.read if weights and weights.knows(chunk.spec) else self.model.initialize)(
                chunk
            )

        self.engine.state.fill(fill)
        for name, buffer in self.engine.buffers().items():
            if weights and weights.knows_buffer(spec := ParamSpec(name, tuple(buffer.shape))):
                weights.read(LocalChunk(spec, Box.whole(spec.shape), buffer, True))
        self.model.initial_values.clear()
        return notices

    def step(
        self,
        batches: Sequence[MicroBatch],
        signals: Callable[[], Signals] = Signals,
        before_update: Callable[[], None] = lambda: None,
    ) -> StepReport:
        """Train on this rank's micro-batches of the next global batch."""
        started, loss_scale = time.perf_counter(), self.scaler.scale
        local_means = self.engine.compute_gradients(batches, loss_scale)
        before_update()
        # Losses, stop requests and peak memory are sent in the gradient-norm all-reduce.
        sums = torch.cat([local_means, self._stats(signals())])
        result = self.optimizer.step(self._hyperparameters, loss_scale, sums)
        iteration = self.progress.iteration + 1
        self.model.after_step(StepContext(iteration=iteration, updated=not result.skipped))
        (loss, *means), stats = result.sums[: len(local_means)], result.sums[len(local_means) :]
        report = self._end_step(started, loss, result.grad_norm, stats)
        if math.isfinite(loss):  # A lower scale cannot fix a loss that is not finite.
            self.scaler.update(result.skipped)
        metrics = dict(zip(self.engine.metric_names, means, strict=True))
        fingerprint = self._totals.fingerprint() if self._totals else None
        return replace(report, metrics=metrics, fingerprint=fingerprint)

    def skip_iteration(self, signals: Callable[[], Signals] = Signals) -> StepReport:
        """Consume the next global batch, without reading it."""
        started, stats = time.perf_counter(), self._stats(signals())
        self.topology.world.all_reduce(stats)
        report = self._end_step(started, math.nan, math.nan, stats.tolist())
        return replace(report, skipped_by_request=True)

    def _decoder(self, build: BuildContext) -> Decoder:
        config, stages = self.config, own_stages(self.config, self.topology)
        length, seed = config.data.seq_length, config.training.seed
        return Decoder(config.plugins.spec, build, stages, seq_length=length, seed=seed)

    def _batch_size(self) -> int:
        return self.config.training.batch.size_at(self.progress.consumed_samples)

    def _stats(self, signals: Signals) -> torch.Tensor:
        """To be summed over the world: each rank's peak memory, then the signals."""
        world, device = self.topology.world, self.topology.device
        stats = torch.zeros(world.size + len(signals), dtype=torch.float64, device=device)
        stats[world.rank].fill_(peak_memory_bytes(device))
        for place, raised in enumerate(signals, world.size):
            if raised:
                stats[place].fill_(1)
        return stats

    def _end_step(
        self, started: float, loss: float, grad_norm: float, stats: Sequence[float]
    ) -> StepReport:
        progress, ranks, rate = self.progress, self.topology.world.size, self._learning_rate()
        batch_size = progress.advance(self.config, trained=math.isfinite(grad_norm))
        return StepReport(
            iteration=progress.iteration,
            consumed_samples=progress.consumed_samples,
            batch_size=batch_size,
            loss=loss,
            grad_norm=grad_norm,
            learning_rate=rate,
            next_learning_rate=self._learning_rate(),
            loss_scale=self.scaler.scale,
            seconds=time.perf_counter() - started,
            peak_memory_bytes=int(max(stats[:ranks])),
            signals=Signals(*map(bool, stats[ranks:])),
        )

    def _learning_rate(self, embedding: bool = False) -> float:
        samples = self.progress.schedule_samples
        return learning_rate(self.config.learning_rate, samples, embedding=embedding)

    def _hyperparameters(self, sharded: ShardedParam) -> Hyperparameters | None:
        if not sharded.param.requires_grad:
            return None
        rate = self._learning_rate(sharded.spec.embedding)
        return hyperparameters(self.config.optimizer, sharded.spec, rate)
