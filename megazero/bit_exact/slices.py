"""One of the N tensor slices, and where its parameters lie in those of the rank that runs it."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from megazero.distributed.group import Group
from megazero.pipeline.layers import Layer, PipelineModel
from megazero.sharding.parameter import ShardedParam, placeholder
from megazero.zero.fixed_point import FixedPointGrads
from megazero.zero.param_group import FlatParamGroup
from megazero.zero.prefetch import ParamAccess

# Adds a piece of the named parameter's gradient to its integers: (name, integers, piece).
AddGradient = Callable[[str, Tensor, Tensor], None]


class _Span(NamedTuple):
    """A range of the split dimension."""

    in_slice: int
    in_rank: int
    length: int


class Slice:
    """It has the layers that rank `group.rank` of N would have.

    If its rank runs no other slice, they are the rank's own. Otherwise each task gets a dense copy
    of its share of the weights, so that every kernel sees what it would see on that rank.
    """

    def __init__(
        self, model: PipelineModel, group: Group, rank_model: PipelineModel, ranks: Group
    ) -> None:
        self.model, self._group, self._ranks = model, group, ranks
        self.layers = dict(zip(_layers_of(rank_model), _layers_of(model), strict=True))
        self._params = {
            theirs: ours
            for pair in self.layers.items()
            for theirs, ours in zip(*(layer.sharded_params for layer in pair), strict=True)
        }
        self._spans = {theirs: self._find_spans(theirs) for theirs in self._params}
        for rank_layer, layer in self.layers.items():
            _share_buffers(rank_layer, layer)

    @contextmanager
    def accessing(self, access: ParamAccess, add: AddGradient) -> Iterator[None]:
        """Goes around a task. Its gradients are summed in fp32, and then given to `add`."""
        read = [(theirs, ours) for theirs, ours in self._pairs(access.reads) if ours is not theirs]
        written = [ours for _, ours in self._pairs(access.writes)]
        for theirs, ours in read:
            ours.bind(self._copy(theirs, ours))
        for ours in written:
            ours.main_grad = ours.param.new_empty(ours.param.shape, dtype=torch.float32)
            ours.written = False
        yield
        for unit in access.writes:
            self._round_gradients(unit, add)
        for ours in written:
            ours.main_grad = None
        for _, ours in read:
            ours.unbind(placeholder((), ours.param.dtype, ours.param.device))

    def _pairs(self, units: Iterable[FlatParamGroup]) -> list[tuple[ShardedParam, ShardedParam]]:
        return [(theirs, self._params[theirs]) for unit in units for theirs in unit.sharded_params]

    def _copy(self, theirs: ShardedParam, ours: ShardedParam) -> Tensor:
        values = ours.param.new_zeros(ours.param.shape)  # A vocabulary's padding stays zero.
        for target, source in self._matching(theirs, values, theirs.param.detach()):
            target.copy_(source)
        return values

    def _round_gradients(self, unit: FlatParamGroup, add: AddGradient) -> None:
        assert isinstance(unit.gradients, FixedPointGrads)
        for (theirs, ours), integers in zip(self._pairs([unit]), unit.gradients.views, strict=True):
            if ours.written:
                for piece, target in self._matching(theirs, ours.open_grad(), integers):
                    add(theirs.spec.name, target, piece)

    def _matching(
        self, theirs: ShardedParam, of_slice: Tensor, of_rank: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The same elements of both, as matrices whose rows are dense."""
        if (dim := theirs.spec.split_dim) is None:
            yield of_slice.view(1, -1), of_rank.view(1, -1)
            return
        rows = math.prod(of_slice.shape[:dim])
        for span in self._spans[theirs]:
            yield (
                of_slice.narrow(dim, span.in_slice, span.length).view(rows, -1),
                of_rank.narrow(dim, span.in_rank, span.length).view(rows, -1),
            )

    def _find_spans(self, theirs: ShardedParam) -> list[_Span]:
        """One for each fused segment. Slices that share a key/value head have the same one."""
        if theirs.spec.split_dim is None:
            return []
        ours, held = (theirs.spec.tp_slices(g.rank, g.size) for g in (self._group, self._ranks))
        return [
            _Span(own.local_start, outer.local_start + own.start - outer.start, own.length)
            for own, outer in zip(ours, held, strict=True)
        ]


def _layers_of(model: PipelineModel) -> list[Layer]:
    return [layer for layers in model.stages.values() for layer in layers]


def _share_buffers(source: Layer, target: Layer) -> None:
    """A checkpoint's values are loaded into the rank's own."""
    for name, buffer in source.buffers().items():
        path, _, key = name.removeprefix(f"{source.name}.").rpartition(".")
        setattr(target.module.get_submodule(path), key, buffer)
