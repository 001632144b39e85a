"""One pipeline stage: its passes as lists of tasks, and what each task does.

Each layer has a graph of its own, and backward is called layer by layer. So the order of ZeRO's
collectives is written here, as data, and no hook has a say in it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megazero.config.layout import RecomputeConfig
from megazero.pipeline.actions import Pass
from megazero.pipeline.layers import LOSS, FusedLoss, Layer, LayerContext, TokenValues
from megazero.sharding.parameter import DeferredGradients, add_gradients, take_gradients
from megazero.zero.param_group import FlatParamGroup
from megazero.zero.prefetch import ParamAccess


class Graph(NamedTuple):
    """What a layer's forward has recorded."""

    x: Tensor | None
    y: Tensor | None  # None for the head.
    losses: list[TokenValues]


@dataclass
class MicrobatchState:
    """One micro-batch on its way through a stage."""

    contexts: Mapping[Layer, LayerContext]
    # The gradient of a token's loss, indexed by `TokenValues.masked`. None when evaluating.
    grad_scale: Callable[[], Tensor] | None
    value: Tensor | None = None  # The activation going forward, or its gradient going back.
    sums: list[tuple[str, bool, Tensor]] = field(default_factory=list)  # With name and `masked`.
    inputs: dict[Layer, Tensor | None] = field(default_factory=dict)  # Kept for a later forward.
    graphs: dict[Layer, Graph] = field(default_factory=dict)
    deferred: dict[Layer, DeferredGradients] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    run: Callable[[Layer, MicrobatchState], None]
    layer: Layer
    access: ParamAccess


class Stage:
    def __init__(
        self,
        layers: Sequence[Layer],
        units: Mapping[str, Sequence[FlatParamGroup]],
        recompute: RecomputeConfig,
        split_backward: bool,
    ) -> None:
        self._layers = layers
        self._units = {
            layer: tuple(unit for bucket in layer.params_by_bucket for unit in units[bucket])
            for layer in layers
        }
        self._split_backward = split_backward
        self._recompute_chunks = _recompute_chunks(layers, recompute)

    def evaluation_tasks(self) -> list[Task]:
        return [self._reading(_evaluate, layer) for layer in self._layers]

    def training_tasks(self) -> dict[Pass, list[Task]]:
        forward: list[Task] = []
        backward: list[Task] = []
        weights: list[Task] = []
        for layers, recomputed in self._recompute_chunks:
            if recomputed or layers[0].kind == "head":
                forward.append(Task(_keep_input, layers[0], ParamAccess()))
            if layers[0].kind != "head":
                forward += [
                    self._reading(_checkpointed_forward if recomputed else _forward_with_graph, x)
                    for x in layers
                ]
        for layers, recomputed in reversed(self._recompute_chunks):
            if recomputed:
                backward += [self._reading(_recompute, layer) for layer in layers]
            for layer in reversed(layers):
                if self._split_backward and layer.kind == "block":
                    backward.append(self._reading(_backward_inputs, layer))
                    weights.append(Task(_backward_weights, layer, self._writing(layer, ())))
                else:
                    reads = self._units[layer] if layer.backward_reads_parameters else ()
                    backward.append(Task(_backward, layer, self._writing(layer, reads)))
        return {Pass.FORWARD: forward, Pass.BACKWARD: backward, Pass.WEIGHTS: weights}

    def _reading(self, run: Callable[[Layer, MicrobatchState], None], layer: Layer) -> Task:
        return Task(run, layer, ParamAccess(reads=self._units[layer]))

    def _writing(self, layer: Layer, reads: tuple[FlatParamGroup, ...]) -> ParamAccess:
        writes = tuple(unit for unit in self._units[layer] if unit.trainable)
        earlier = self._layers[: self._layers.index(layer)]
        shared = {unit for other in earlier for unit in self._units[other]}
        return ParamAccess(reads, writes, tuple(unit for unit in writes if unit not in shared))


def _recompute_chunks(
    layers: Sequence[Layer], config: RecomputeConfig
) -> list[tuple[list[Layer], bool]]:
    """Runs of layers, and whether each is recomputed from its input."""
    chunks: list[tuple[list[Layer], bool]] = []
    blocks = 0
    for layer in layers:
        recomputed = (
            layer.kind == "block"
            and config.granularity == "full"
            and (config.method == "uniform" or blocks < config.num_layers)
        )
        if recomputed and config.method == "uniform" and blocks % config.num_layers:
            chunks[-1][0].append(layer)
        else:
            chunks.append(([layer], recomputed))
        blocks += layer.kind == "block"
    return chunks


def _forward(
    layer: Layer, microbatch: MicrobatchState, x: Tensor | None, recomputing: bool = False
) -> tuple[Any, list[TokenValues]]:
    """The layer's result, and the losses that it adds. A recomputation adds nothing to the sums."""
    context = microbatch.contexts[layer]
    context.recomputing = recomputing
    result = layer.forward(x, context)
    if isinstance(result, FusedLoss):
        microbatch.sums += [] if result.total is None else [(LOSS, True, result.total)]
    elif layer.kind == "head":
        context.reported.append(TokenValues(LOSS, result, 1.0))
    if not context.reported:
        return result, []
    reported, context.reported = context.reported, []
    if context.owns_tokens and not recomputing:
        for name, values, _, masked in reported:
            total = (values.detach() * context.counted_tokens(masked)).sum(dtype=torch.float64)
            microbatch.sums.append((name, masked, total))
    return result, [loss for loss in reported if loss.weight and loss.values.requires_grad]


@torch.no_grad()
def _evaluate(layer: Layer, microbatch: MicrobatchState) -> None:
    result, _ = _forward(layer, microbatch, microbatch.value)
    microbatch.value = None if layer.kind == "head" else result


def _keep_input(layer: Layer, microbatch: MicrobatchState) -> None:
    microbatch.inputs[layer] = microbatch.value


def _leaf(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.detach().requires_grad_()


def _forward_with_graph(layer: Layer, microbatch: MicrobatchState) -> None:
    x = _leaf(microbatch.value)
    y, losses = _forward(layer, microbatch, x)
    microbatch.graphs[layer], microbatch.value = Graph(x, y, losses), y.detach()


def _checkpointed_forward(layer: Layer, microbatch: MicrobatchState) -> None:
    # With a graph all the same: without one, other kernels might run, and give other bits.
    _forward_with_graph(layer, microbatch)
    del microbatch.graphs[layer]


def _recompute(layer: Layer, microbatch: MicrobatchState) -> None:
    """Run the layer again, from its kept input or else from the output of the layer before it."""
    kept = layer in microbatch.inputs
    x = _leaf(
        microbatch.inputs.pop(layer) if kept else next(reversed(microbatch.graphs.values())).y
    )
    microbatch.graphs[layer] = Graph(x, *_forward(layer, microbatch, x, recomputing=True))


def _backward(layer: Layer, microbatch: MicrobatchState) -> None:
    assert microbatch.grad_scale is not None
    context = microbatch.contexts[layer]
    if layer.kind == "head":
        # The head's forward waits until now, so that its loss and its gradient take one pass.
        x, context.grad_scale = _leaf(microbatch.inputs.pop(layer)), microbatch.grad_scale()[1]
        fused, losses = _forward(layer, microbatch, x)
        y, grad = (fused.hidden, fused.grad) if isinstance(fused, FusedLoss) else (None, None)
    else:
        (x, y, losses), grad = microbatch.graphs.pop(layer), microbatch.value
    # A frozen embedding has no graph.
    outputs, grad_outputs = ([y], [grad]) if y is not None and y.requires_grad else ([], [])
    for _, values, weight, masked in losses:
        per_token = context.counted_tokens(masked) * (weight * microbatch.grad_scale()[int(masked)])
        outputs.append(values.expand_as(per_token))
        grad_outputs.append(per_token)
    torch.autograd.backward(outputs, grad_outputs)
    microbatch.value = None if x is None else torch.zeros_like(x) if x.grad is None else x.grad
    grads = take_gradients(layer.sharded_params)
    if layer in microbatch.deferred:
        microbatch.deferred[layer].writes.append(partial(add_gradients, grads))
    else:
        add_gradients(grads)


def _backward_inputs(layer: Layer, microbatch: MicrobatchState) -> None:
    microbatch.deferred[layer] = DeferredGradients()
    for sharded in layer.sharded_params:
        sharded.deferred = microbatch.deferred[layer]
    _backward(layer, microbatch)
    for sharded in layer.sharded_params:
        sharded.deferred = None


def _backward_weights(layer: Layer, microbatch: MicrobatchState) -> None:
    microbatch.deferred.pop(layer).run()
