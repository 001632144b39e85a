"""Moves a caller's parameters into flat buffers, and makes its replicas equal."""

from collections.abc import Container
from dataclasses import replace

import torch
from torch import Tensor, nn

from megazero.config.deepspeed.parse import EngineConfig
from megazero.distributed.topology import Topology
from megazero.engine.weights import buffers_of
from megazero.engine.wrap_policy import (
    bucket_size,
    sharded_parameters,
    spec_of,
    training_dtype,
    wrap_layers,
)
from megazero.errors import UsageError
from megazero.sharding.spec import MUON_GROUP
from megazero.zero.checksum import checksum
from megazero.zero.dynamic.construction import Shards
from megazero.zero.dynamic.coordinator import ParamCoordinator
from megazero.zero.dynamic.gathered import from_root
from megazero.zero.dynamic.guard import GuardedParam, Sharded, manager_of
from megazero.zero.param_group import FlatParamGroup, Placement
from megazero.zero.state import ShardedState
from megazero.zero.units import make_units


def flatten_model(
    model: nn.Module,
    config: EngineConfig,
    topology: Topology,
    *,
    with_masters: bool,
    for_muon: Container[Tensor],
) -> tuple[ShardedState, dict[FlatParamGroup, nn.Module | None]]:
    """Returns the state, and for each unit the module whose call all-gathers it.

    Every replica takes the values of the first. A layer's own memory is freed before the next
    layer's units are made, so the model is never held twice.
    """
    layers, names = wrap_layers(model, config), sharded_parameters(model)
    placement, capacity = Placement.of(config.zero, topology), bucket_size(model, config)
    owners: dict[FlatParamGroup, nn.Module | None] = {}
    copies: dict[str, int] = {}

    def guarded(param: nn.Parameter) -> GuardedParam:
        spec = spec_of(param, names[param], topology.tensor.size)
        group = MUON_GROUP if param in for_muon else spec.optimizer_group
        return GuardedParam(replace(spec, optimizer_group=group), param)

    for layer in layers:
        name = names[layer.params[0]]
        units = make_units(
            {name: list(map(guarded, layer.params))},
            placement,
            dtype=training_dtype(config),
            persistent=layer.owner is None,
            bucket_size=capacity,
        )
        for unit in units[name]:
            if with_masters and unit.trainable:
                unit.add_master()
            copies |= _move_into(unit, topology)
            owners[unit] = layer.owner
    _place_buffers(model, config, topology)
    if topology.tensor.size > 1:
        copies |= {name: int(checksum(buffer)) for name, buffer in buffers_of(model).items()}
        _check_copies(copies, topology)
    return ShardedState(list(owners), placement), owners


def _move_into(unit: FlatParamGroup, topology: Topology) -> dict[str, int]:
    """Returns the checksums of the parameters that tensor-parallel ranks hold copies of."""
    copies = {}
    for index, sharded in enumerate(unit.sharded_params):
        values = _first_replica(sharded.param, topology)
        target, source = unit.own_range(index, unit.weights, values)
        target.copy_(source)
        sharded.param.grad = None
        if topology.tensor.size > 1 and sharded.spec.split_dim is None:
            copies[sharded.spec.name] = int(checksum(values))
    unit.publish_weights()
    return copies


def _first_replica(param: nn.Parameter, topology: Topology) -> Tensor:
    manager = manager_of(param)
    if isinstance(manager, Shards):
        return manager.take(param).flatten()
    if isinstance(manager, ParamCoordinator) and isinstance(param, Sharded):
        unit, index = manager.places[param]  # A destroyed engine's.
        return unit.all_gather_param(index, unit.weights).flatten()
    return from_root(topology.zero, param, topology.device)


def _place_buffers(model: nn.Module, config: EngineConfig, topology: Topology) -> None:
    integers = [(name, p) for name, p in model.named_parameters() if not p.is_floating_point()]
    for name, buffer in (*model.named_buffers(), *integers):
        values = from_root(topology.zero, buffer.to_dense(), topology.device).view(buffer.shape)
        if buffer.is_sparse:
            values = values.to_sparse(buffer.sparse_dim())
        # Rotary frequencies in 16 bits would put distant positions at the wrong angles.
        exact = not buffer.is_floating_point() or name.endswith("inv_freq")
        if config.precision.dtype != "float32" and not exact:
            values = values.to(getattr(torch, config.precision.dtype))
        buffer.data = values


def _check_copies(checksums: dict[str, int], topology: Topology) -> None:
    everyone = topology.tensor.all_gather_object(checksums)
    for name in checksums:
        if len({theirs[name] for theirs in everyone}) > 1:
            raise UsageError(
                f"{name} differs between tensor-parallel ranks. Give them the same seed if it is a "
                "copy; if they split it, set its tensor_model_parallel and partition_dim"
            )
