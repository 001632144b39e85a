"""Moves a caller's parameters into flat buffers, and makes its replicas equal."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from megazero.config.deepspeed.parse import EngineConfig
from megazero.distributed.topology import Topology
from megazero.engine.wrap_policy import Bundle, sharded_parameters, spec_of, training_dtype
from megazero.errors import UsageError
from megazero.zero.dynamic.construction import Shards
from megazero.zero.dynamic.gathered import checksum, from_root
from megazero.zero.dynamic.guard import GuardedParam, keeper_of
from megazero.zero.param_group import FlatParamGroup, Placement
from megazero.zero.state import ShardedState


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """What the state dict has besides the sharded parameters."""
    sharded = sharded_parameters(model)
    entries = model.state_dict(keep_vars=True).items()
    return {
        name: kept for name, kept in entries if isinstance(kept, Tensor) and kept not in sharded
    }


def adopt(
    model: nn.Module, bundles: Sequence[Bundle], config: EngineConfig, topology: Topology
) -> ShardedState:
    """Every replica takes the values of its data-parallel group's first rank, a unit at a time."""
    names, placement = sharded_parameters(model), Placement.of(config.zero, topology)
    units, copies = [], {}
    for bundle in bundles:
        first = bundle.params[0]
        sharded_params = [
            GuardedParam(spec_of(p, names[p], topology.tensor.size), p) for p in bundle.params
        ]
        dtype = training_dtype(first, names[first], config)
        unit = FlatParamGroup(
            names[first], sharded_params, placement, dtype, persistent=bundle.owner is None
        )
        if unit.trainable:
            unit.add_master()
        for index, sharded in enumerate(sharded_params):
            values = _first_replica(sharded.param, topology)
            target, source = unit.own_range(index, unit.weights, values)
            target.copy_(source)
            sharded.param.grad = None
            if topology.tensor.size > 1 and sharded.spec.split_dim is None:
                copies[sharded.spec.name] = checksum(values)
        unit.publish_weights()
        units.append(unit)
    _place_buffers(model, config, topology)
    if topology.tensor.size > 1:
        copies |= {name: checksum(buffer) for name, buffer in buffers_of(model).items()}
        _check_copies(copies, topology)
    return ShardedState(units, placement)


def _first_replica(param: nn.Parameter, topology: Topology) -> Tensor:
    if isinstance(shards := keeper_of(param), Shards):
        return shards.take(param).flatten()
    return from_root(topology.data, param, topology.device)


def _place_buffers(model: nn.Module, config: EngineConfig, topology: Topology) -> None:
    integers = [(name, p) for name, p in model.named_parameters() if not p.is_floating_point()]
    for name, buffer in (*model.named_buffers(), *integers):
        values = from_root(topology.data, buffer.to_dense(), topology.device).view(buffer.shape)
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
