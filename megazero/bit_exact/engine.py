"""The pipeline engine, with each task run once for each slice and every sum exact."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megazero.bit_exact.lockstep import Lockstep
from megazero.bit_exact.slices import Slice
from megazero.bit_exact.sums import from_limbs, to_limbs
from megazero.bit_exact.totals import GradientTotals
from megazero.config.layout import LayoutConfig
from megazero.distributed.topology import Topology
from megazero.distributed.work import Work
from megazero.kernels.interface import Kernels
from megazero.pipeline.batch import MicroBatch
from megazero.pipeline.engine import PipelineEngine, count_tokens
from megazero.pipeline.layers import Layer, PipelineModel
from megazero.pipeline.stage import MicrobatchState, Task
from megazero.zero.fixed_point import FixedPointGrads

# Gradients are multiples of 2^-48, times the loss scale. int64 then reaches 2^15, and we keep a
# bit to spare.
_FRACTION_BITS, _TOTAL_BITS = 48, 62


class BitExactEngine(PipelineEngine):
    """Each micro-batch must be one sample, and `batch_size` says how many the step has."""

    bit_exact = True

    def __init__(
        self,
        model: PipelineModel,
        topology: Topology,
        layout: LayoutConfig,
        *,
        slices: Sequence[Slice],
        lockstep: Lockstep,
        kernels: Kernels,
        batch_size: Callable[[], int],
    ) -> None:
        super().__init__(model, topology, layout)
        self._slices, self._lockstep, self._kernels = slices, lockstep, kernels
        self.totals = GradientTotals(self.state, self._layer_of_each_parameter())
        self._batch_size = batch_size
        self._step = self._limit = math.nan  # Of the integers, and in multiples of that.

    @property
    def running_layers(self) -> list[Layer]:
        return [layer for each in self._slices for layer in each.layers.values()]

    def compute_gradients(self, batches: Sequence[MicroBatch], loss_scale: float = 1.0) -> Tensor:
        self._step = 2.0 ** (math.frexp(loss_scale)[1] - 1 - _FRACTION_BITS)
        # A sum may wrap in one layout and not in another, so each term is bounded instead. An
        # element gets one from each sample and slice at most, and a tied table's at both ends.
        terms = self._batch_size() * max(2, len(self._slices) * self._layout.tensor)
        self._limit = 2.0 ** (_TOTAL_BITS - (terms - 1).bit_length())
        means = super().compute_gradients(batches, loss_scale)
        self.totals.measure(self._step)
        for unit in (unit for unit in self.state.units if unit.has_gradient):
            assert isinstance(unit.gradients, FixedPointGrads)
            unit.gradients.to_float(self._step)
        return means

    def _new_microbatch(
        self, batch: MicroBatch, stage: int, grad_scale: Callable[[], Tensor] | None
    ) -> list[MicrobatchState]:
        contexts = (x.model.contexts(batch, stage, grad_scale is not None) for x in self._slices)
        return [MicrobatchState(own, grad_scale) for own in contexts]

    def _run_task(self, task: Task, microbatch: Sequence[MicrobatchState]) -> None:
        def run(index: int) -> None:
            own = self._slices[index]
            with own.accessing(task.access, self._add_gradient):
                task.run(own.layers[task.layer], microbatch[index])

        self._lockstep.run(run)

    def _add_gradient(self, name: str, integers: Tensor, piece: Tensor) -> None:
        overflow = self.totals.overflow_of(name)
        self._kernels.add_fixed_point(integers, piece, 1 / self._step, self._limit, overflow)

    def _start_counting(self, batches: Sequence[MicroBatch]) -> tuple[Tensor, Work]:
        counts = torch.stack([count_tokens([batch]) for batch in batches])
        limbs, total = to_limbs(counts).sum(0), torch.empty_like(counts[0])
        work = self._topology.loss.start_all_reduce(limbs)
        return total, work.then(lambda: total.copy_(from_limbs(limbs)))

    def _add_up(self, terms: Sequence[Sequence[Tensor]]) -> Tensor:
        """The first rank's share is the whole, so that adding the others' rounds nothing."""
        world = self._topology.world
        zero = torch.zeros((), dtype=torch.float64, device=self._topology.device)
        limbs = torch.stack([to_limbs(torch.stack([zero, *own])).sum(0) for own in terms])
        world.all_reduce(limbs)
        return from_limbs(limbs if world.rank == 0 else limbs.zero_())

    def _layer_of_each_parameter(self) -> dict[str, str]:
        """Collective. From the input to the output, with a tied table in the embedding."""
        ours = [
            (stage, [(p.spec.name, layer.name) for layer in layers for p in layer.sharded_params])
            for stage, layers in self.model.stages.items()
        ]
        everyone = self._topology.pipeline.all_gather_object(ours)
        layer_of: dict[str, str] = {}
        for _, pairs in sorted(stage for theirs in everyone for stage in theirs):
            for name, layer in pairs:
                layer_of.setdefault(name, layer)
        return layer_of
