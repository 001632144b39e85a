"""From a model's layers to ZeRO's units."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from megazero.sharding.parameter import ShardedParam
from megazero.zero.param_group import FlatParamGroup, Placement


class _Kind(NamedTuple):
    """What the parameters of a unit have in common."""

    gradient_axes: tuple[str, ...]
    dtype: torch.dtype
    trainable: bool
    optimizer_group: str  # A unit has one update rule, and keeps the state of that rule only.


def make_units(
    layers: Mapping[str, Sequence[ShardedParam]],
    placement: Placement,
    *,
    dtype: torch.dtype | None = None,
    persistent: bool = False,
    bucket_size: float = math.inf,
) -> dict[str, tuple[FlatParamGroup, ...]]:
    """Each layer's units: one per kind of parameter, in the order in which the kinds appear.

    The whole world calls this together. A layer's only unit has its name; several are "name/0",
    "name/1" and so on. `dtype` replaces the parameters' own, and a kind with more than
    `bucket_size` elements is divided further. A parameter that is frozen or unfrozen later stays
    in its unit, which is trainable while any of its parameters is.
    """
    kinds: dict[str, dict[_Kind, list[ShardedParam]]] = {name: defaultdict(list) for name in layers}
    for name, sharded_params in layers.items():
        for sharded in sharded_params:
            spec, param = sharded.spec, sharded.param
            stored = dtype or param.dtype
            kind = _Kind(spec.gradient_axes, stored, param.requires_grad, spec.optimizer_group)
            kinds[name][kind].append(sharded)

    # Stages hold different parameters, but all of them must help to make each group.
    ours = sorted({kind.gradient_axes for layer in kinds.values() for kind in layer})
    stages = placement.topology.pipeline.all_gather_object(ours)
    needed = sorted({tuple(axes) for stage in stages for axes in stage})
    placements = {axes: placement.over(axes) for axes in needed}

    units = {}
    for name, layer in kinds.items():
        buckets = [(kind, b) for kind, own in layer.items() for b in _buckets(own, bucket_size)]
        units[name] = tuple(
            FlatParamGroup(
                name if len(buckets) == 1 else f"{name}/{number}",
                bucket,
                placements[kind.gradient_axes],
                kind.dtype,
                persistent=persistent,
            )
            for number, (kind, bucket) in enumerate(buckets)
        )
    return units


def _buckets(params: Sequence[ShardedParam], capacity: float) -> Iterator[list[ShardedParam]]:
    bucket: list[ShardedParam] = []
    size = 0
    for sharded in params:
        if bucket and size + sharded.param.numel() > capacity:
            yield bucket
            bucket, size = [], 0
        bucket.append(sharded)
        size += sharded.param.numel()
    yield bucket
