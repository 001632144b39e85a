"""What a user's layer costs, or one with experts or latents: from a pass on the meta device.

The plain built-in layer in the same place is traced too. The planner knows that one in detail, on
a CPU as on a GPU, and adds the difference.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megazero.config.experts import ExpertConfig
from megazero.config.latent import LatentConfig
from megazero.config.run import RunConfig
from megazero.diagnostics.dry_run import dry_run_kernels
from megazero.diagnostics.meta_gpu import MetaGpu
from megazero.distributed.fake import FakeTopology
from megazero.errors import UsageError
from megazero.kernels.interface import AttentionOptions
from megazero.models.cost import keys_seen
from megazero.models.decoder import Decoder, build_context
from megazero.models.spec import DECODER, ModelSpec
from megazero.pipeline.actions import Pass
from megazero.pipeline.batch import MicroBatch
from megazero.pipeline.layers import Layer
from megazero.pipeline.stage import MicrobatchState, Stage
from megazero.tensor_parallel.linear_function import ParallelLinear

_MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm")


class Costs(NamedTuple):
    """Of one micro-batch. The passes' figures are forward's and backward's together."""

    saved: int = 0  # Bytes, from forward to backward.
    peak: int = 0  # The most bytes at any moment, `saved` included.
    deferred: int = 0  # Bytes, from a split backward to its weight gradients.
    flops: int = 0  # Of the matmuls outside parallel linears and attention.
    scores: float = 0  # Attention's multiply-adds between queries and keys, in forward.
    written: int = 0  # Bytes of all tensors made.
    calls: int = 0  # Of operators that make one.


def extra_costs(config: RunConfig, number: int, batch: MicroBatch, fused: bool) -> Costs:
    """What the model's layer `number` costs beyond the plain built-in one, in `config.layout`."""
    try:
        theirs = _trace(config.plugins.spec, config, number, batch, fused)
    except (RuntimeError, NotImplementedError) as error:
        raise UsageError(
            f"layer {number} of the model cannot be priced, as it does not run on tensors "
            f"without values: {str(error).splitlines()[0]}"
        ) from None
    ours = _trace(DECODER, plain(config), number, batch, fused)
    return Costs._make(a - b for a, b in zip(theirs, ours, strict=True))


def plain(config: RunConfig) -> RunConfig:
    """With the same sizes, in blocks that have an MLP and the usual attention."""
    return replace(config, model=config.model.without(ExpertConfig, LatentConfig))


class _Counting(MetaGpu):
    def __init__(self) -> None:
        super().__init__()
        self.flops = self.written = self.calls = 0

    def _run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op._opname in _MATMULS:
            left, right = [x for x in args if isinstance(x, Tensor) and x.dim() > 1][-2:]
            self.flops += 2 * left.numel() * right.shape[-1]
        result = super()._run(op, args, kwargs)
        if op._opname == "_grouped_mm" and result.dim() == 3:
            # A weight gradient does not grow with the tokens, as all that is traced must.
            self._count(result.untyped_storage(), 0)
        return result

    def _count(self, storage: torch.UntypedStorage, size: int | None = None) -> None:
        before = self.current
        super()._count(storage, size)
        self.written += self.current - before
        self.calls += self.current > before


def _trace(
    spec: ModelSpec, config: RunConfig, number: int, batch: MicroBatch, fused: bool
) -> Costs:
    kernels, scores = dry_run_kernels(fused), []
    attend = kernels.attention

    def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if torch._C._current_autograd_node() is None:  # Not a selective recomputation.
            scores.append(query.numel() * keys_seen(options.window, query.shape[1]))
        return attend(query, key, value, options)

    topology = FakeTopology(config.layout)
    build = build_context(config, topology, replace(kernels, attention=attention))
    with _Counting() as gpu:
        stages = {0: range(number, number + 1)}
        decoder = Decoder(spec, build, stages, seq_length=config.data.seq_length)
        (layer,) = decoder.stages[0]
        for sharded in layer.sharded_params:
            sharded.bind(torch.empty_like(sharded.param))
            sharded.main_grad = torch.empty_like(sharded.param, dtype=torch.float32)
        batch, scale = batch.to(topology.device), torch.ones(2, device=topology.device)
        state = MicrobatchState(decoder.contexts(batch, 0, training=True), lambda: scale)
        split = config.layout.schedule == "zero-bubble"
        whole = replace(config.layout.recompute, granularity="none")
        tasks = Stage([layer], defaultdict(tuple), whole, split).training_tasks()
        gpu.flops = gpu.written = gpu.calls = 0
        gpu.peak, start, held = gpu.current, gpu.current, {}
        for kind in Pass:
            state.value = None if kind is Pass.WEIGHTS else decoder.activation_buffer(batch)
            for task in tasks[kind]:
                task.run(layer, state)
            state.value, held[kind] = None, gpu.current - start
    flops = gpu.flops - 6 * batch.tokens.numel() * _in_linears(layer)
    saved, deferred = held[Pass.FORWARD], held[Pass.BACKWARD] * split
    return Costs(saved, gpu.peak - start, deferred, flops, sum(scores), gpu.written, gpu.calls)


def _in_linears(layer: Layer) -> int:
    return sum(linear.sharded_params[0].param.numel() for linear in split_linears(layer))


def split_linears(layer: Layer) -> list[ParallelLinear]:
    linears = (module for module in layer.module.modules() if isinstance(module, ParallelLinear))
    return [linear for linear in linears if linear.splits_output is not None]
