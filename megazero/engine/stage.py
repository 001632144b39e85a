"""One pipeline stage: its passes as lists of tasks, and what each task does.

Each layer has a graph of its own, and backward is called layer by layer. So the order of ZeRO's
collectives is written here, as data, and no hook has a say in it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megazero.config.layout import RecomputeConfig
from megazero.pipeline.actions import Pass
from megazero.pipeline.layers import Layer, LossLayer
from megazero.zero.static_order import Visit
from megazero.zero.unit import Unit


@dataclass
class Flight:
    """One micro-batch on its way through a stage."""

    context: Any
    grad_scale: Callable[[], Tensor] | None  # None when evaluating.
    value: Tensor | None = None  # The activation going forward, or its gradient going back.
    loss: Tensor | None = None
    inputs: dict[Layer, Tensor | None] = field(default_factory=dict)  # Kept for a later forward.
    graphs: dict[Layer, tuple[Tensor | None, Tensor]] = field(default_factory=dict)
    deferred: dict[Layer, list[Callable[[], None]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    run: Callable[[Layer, Flight], None]
    layer: Layer
    visit: Visit


class Stage:
    def __init__(
        self,
        layers: Sequence[Layer],
        units: Mapping[str, Unit],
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
                forward.append(Task(_keep_input, layers[0], Visit()))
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

    def _reading(self, run: Callable[[Layer, Flight], None], layer: Layer) -> Task:
        return Task(run, layer, Visit(reads=self._units[layer]))

    def _writing(self, layer: Layer, reads: tuple[Unit, ...]) -> Visit:
        writes = tuple(unit for unit in self._units[layer] if unit.trainable)
        earlier = self._layers[: self._layers.index(layer)]
        shared = {unit for other in earlier for unit in self._units[other]}
        return Visit(reads, writes, tuple(unit for unit in writes if unit not in shared))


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
def _evaluate(layer: Layer, flight: Flight) -> None:
    if isinstance(layer, LossLayer):
        assert flight.value is not None
        flight.loss, flight.value = layer.loss(flight.value, flight.context, None), None
    else:
        flight.value = layer(flight.value, flight.context)


def _keep_input(layer: Layer, flight: Flight) -> None:
    flight.inputs[layer] = flight.value


def _leaf(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.detach().requires_grad_()


def _record(layer: Layer, flight: Flight) -> None:
    x = _leaf(flight.value)
    y = layer(x, flight.context)
    flight.graphs[layer], flight.value = (x, y), y.detach()


def _pass_on(layer: Layer, flight: Flight) -> None:
    # With a graph all the same: without one, other kernels might run, and give other bits.
    _record(layer, flight)
    del flight.graphs[layer]


def _replay(layer: Layer, flight: Flight) -> None:
    """Record the layer again, from its kept input or else from the layer replayed before it."""
    kept = layer in flight.inputs
    x = _leaf(flight.inputs.pop(layer) if kept else next(reversed(flight.graphs.values()))[1])
    flight.graphs[layer] = x, layer(x, flight.context)


def _backward(layer: Layer, flight: Flight) -> None:
    if isinstance(layer, LossLayer):
        x = _leaf(flight.inputs.pop(layer))
        assert x is not None and flight.grad_scale is not None
        flight.loss = layer.loss(x, flight.context, flight.grad_scale())
    else:
        x, y = flight.graphs.pop(layer)
        if y.requires_grad:  # A frozen embedding has no graph.
            y.backward(flight.value)
    flight.value = None if x is None else x.grad
    for slots in layer.units.values():
        for slot in slots:
            slot.collect()


def _backward_inputs(layer: Layer, flight: Flight) -> None:
    slots = [slot for slots in layer.units.values() for slot in slots]
    flight.deferred[layer] = []
    for slot in slots:
        slot.deferred = flight.deferred[layer]
    _backward(layer, flight)
    for slot in slots:
        slot.deferred = None


def _backward_weights(layer: Layer, flight: Flight) -> None:
    for write in flight.deferred.pop(layer):
        write()
