"""One pipeline stage: its passes as lists of tasks, and what each task does.

Each layer has a graph of its own, and backward is called layer by layer. So the order of ZeRO's
collectives is written here, as data, and no hook has a say in it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megazero.config.layout import RecomputeConfig
from megazero.pipeline.actions import Pass
from megazero.pipeline.layers import Layer, LossLayer
from megazero.sharding.parameter import DeferredGradients, add_gradients, take_gradients
from megazero.zero.param_group import FlatParamGroup
from megazero.zero.prefetch import ParamAccess


@dataclass
class MicrobatchState:
    """One micro-batch on its way through a stage."""

    context: Any
    grad_scale: Callable[[], Tensor] | None  # None when evaluating.
    value: Tensor | None = None  # The activation going forward, or its gradient going back.
    loss: Tensor | None = None
    inputs: dict[Layer, Tensor | None] = field(default_factory=dict)  # Kept for a later forward.
    graphs: dict[Layer, tuple[Tensor | None, Tensor]] = field(default_factory=dict)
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
        units: Mapping[str, FlatParamGroup],
        recompute: RecomputeConfig,
        split_backward: bool,
    ) -> None:
        self._layers = layers
        self._units = {layer: tuple(units[name] for name in layer.units) for layer in layers}
        self._split_backward = split_backward
        self._segments = _segments(layers, recompute)

    def evaluation_tasks(self) -> list[Task]:
        return [self._reading(_evaluate, layer) for layer in self._layers]

    def training_tasks(self) -> dict[Pass, list[Task]]:
        forward: list[Task] = []
        backward: list[Task] = []
        weights: list[Task] = []
        for layers, recomputed in self._segments:
            if recomputed or isinstance(layers[0], LossLayer):
                forward.append(Task(_keep_input, layers[0], ParamAccess()))
            if not isinstance(layers[0], LossLayer):
                forward += [self._reading(_pass_on if recomputed else _record, x) for x in layers]
        for layers, recomputed in reversed(self._segments):
            if recomputed:
                backward += [self._reading(_replay, layer) for layer in layers]
            for layer in reversed(layers):
                if self._split_backward and layer.is_block:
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


def _segments(layers: Sequence[Layer], config: RecomputeConfig) -> list[tuple[list[Layer], bool]]:
    """Runs of layers, and whether each is recomputed from its input."""
    segments: list[tuple[list[Layer], bool]] = []
    blocks = 0
    for layer in layers:
        recomputed = (
            layer.is_block
            and config.granularity == "full"
            and (config.method == "uniform" or blocks < config.num_layers)
        )
        if recomputed and config.method == "uniform" and blocks % config.num_layers:
            segments[-1][0].append(layer)
        else:
            segments.append(([layer], recomputed))
        blocks += layer.is_block
    return segments


@torch.no_grad()
def _evaluate(layer: Layer, microbatch: MicrobatchState) -> None:
    if isinstance(layer, LossLayer):
        assert microbatch.value is not None
        microbatch.loss, microbatch.value = (
            layer.loss(microbatch.value, microbatch.context, None),
            None,
        )
    else:
        microbatch.value = layer(microbatch.value, microbatch.context)


def _keep_input(layer: Layer, microbatch: MicrobatchState) -> None:
    microbatch.inputs[layer] = microbatch.value


def _leaf(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.detach().requires_grad_()


def _record(layer: Layer, microbatch: MicrobatchState) -> None:
    x = _leaf(microbatch.value)
    y = layer(x, microbatch.context)
    microbatch.graphs[layer], microbatch.value = (x, y), y.detach()


def _pass_on(layer: Layer, microbatch: MicrobatchState) -> None:
    # With a graph all the same: without one, other kernels might run, and give other bits.
    _record(layer, microbatch)
    del microbatch.graphs[layer]


def _replay(layer: Layer, microbatch: MicrobatchState) -> None:
    """Record the layer again, from its kept input or else from the layer replayed before it."""
    kept = layer in microbatch.inputs
    x = _leaf(
        microbatch.inputs.pop(layer) if kept else next(reversed(microbatch.graphs.values()))[1]
    )
    microbatch.graphs[layer] = x, layer(x, microbatch.context)


def _backward(layer: Layer, microbatch: MicrobatchState) -> None:
    if isinstance(layer, LossLayer):
        x = _leaf(microbatch.inputs.pop(layer))
        assert x is not None and microbatch.grad_scale is not None
        microbatch.loss = layer.loss(x, microbatch.context, microbatch.grad_scale())
    else:
        x, y = microbatch.graphs.pop(layer)
        if y.requires_grad:  # A frozen embedding has no graph.
            y.backward(microbatch.value)
    microbatch.value = None if x is None else x.grad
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
