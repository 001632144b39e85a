"""Overlap changes when things happen, and never a bit of the result."""

from unittest import mock

import pytest

from megazero.zero.gradients import FlatGrads
from megazero.zero.reductions import Reductions
from tests.engine.stand_ins import slow_down
from tests.engine.support import (
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    STAGES,
    Pair,
    Routed,
    assert_same,
    on_ranks,
    own_route,
    same_route,
    settings,
    start,
    train,
)


def sometimes_own_route(model, step, micro, rank):
    return (own_route if (step, micro) == (1, 1) else same_route)(model, step, micro, rank)


def trained(topology, stage, overlap, zero):
    config = settings(stage, 2, {"overlap_comm": overlap, **zero})
    return train(start(Routed(), config, topology), sometimes_own_route)


def check_overlap(topology, layouts):
    expected = [trained(topology, stage, False, zero) for stage, zero in layouts]
    slow_down(topology)
    for (stage, zero), weights in zip(layouts, expected, strict=True):
        assert_same(trained(topology, stage, True, zero), weights)


@on_ranks(3)
def test_overlap_changes_no_bit_on_a_slow_network(topology):
    offloaded = 3, OFFLOAD_OPTIMIZER | OFFLOAD_PARAM
    check_overlap(topology, [*((stage, {}) for stage in STAGES), offloaded])


@on_ranks(4)
def test_sharding_over_part_of_the_ranks_equals_one_process(topology):
    layouts = [(stage, {"mics_shard_size": 2}) for stage in (1, 2, 3)]
    check_overlap(topology, layouts[1:])
    for stage, zero in layouts:
        engine = Pair(Routed(), settings(stage, 2, zero), topology).train(own_route, steps=2)
        assert engine._model.state.placement.shards.size == 2


@on_ranks(2)
def test_the_slow_network_shows_a_bucket_that_is_refilled_too_soon(topology):
    honest_open = FlatGrads.open
    buckets = {}

    def open_shared_bucket(self):
        if not self.is_open:
            honest_open(self)
            self._unsharded = buckets.setdefault(len(self._unsharded), self._unsharded)
            for sharded, view in zip(
                self._sharded_params, self._layout.views(self._unsharded), strict=True
            ):
                sharded.main_grad = view

    with (
        mock.patch.object(FlatGrads, "open", open_shared_bucket),
        pytest.raises(AssertionError, match=r"first\.weight"),
    ):
        check_overlap(topology, [(2, {})])


@on_ranks(2)
def test_no_reduction_starts_before_its_last_gradient(topology):
    honest_start, written = Reductions.start, []

    def recording_start(self, units):
        written.extend(
            sharded.written and sharded.main_grad is not None
            for unit in units
            for sharded in unit.sharded_params
        )
        honest_start(self, units)

    with mock.patch.object(Reductions, "start", recording_start):
        for stage in STAGES:
            train(start(Routed(), settings(stage), topology), steps=2)
    assert written and all(written)
