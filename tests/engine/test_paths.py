"""Ranks that take different paths, and what ranks that take the same one pay for it."""

from collections import Counter

import pytest
import torch
from torch import nn

from megazero.errors import RunError
from tests.engine.support import (
    STAGES,
    WIDTH,
    Pair,
    Routed,
    assert_same,
    inputs,
    on_ranks,
    own_route,
    same_route,
    settings,
    start,
    train,
)


def routes(*of_rank):
    return lambda model, step, micro, rank: model(inputs(step, micro, rank), of_rank[rank])


def collectives(topology, work):
    topology.comm_stats.recent.clear()
    work()
    return list(topology.comm_stats.recent)


@on_ranks(3)
def test_other_modules_orders_and_call_counts_equal_one_process(topology):
    for stage in STAGES:
        Pair(Routed(), settings(stage), topology).train(own_route)


@on_ranks(2)
def test_gradients_in_opposite_orders_are_not_mixed_up(topology):
    for stage in STAGES:
        config = settings(stage, 1, {"reduce_bucket_size": 1})
        Pair(Routed(), config, topology).train(routes([0, 1], [1, 0]), steps=2)


@on_ranks(2)
def test_a_parameter_that_no_rank_used_gets_no_decay_and_no_step(topology):
    for stage in STAGES:
        pair = Pair(Routed(), settings(stage, 1, {"reduce_bucket_size": 1000}), topology)
        weights = pair.train(routes([0], [0, 1]), steps=2).full_state_dict()
        assert torch.equal(weights["branches.2.weight"], Routed().branches[2].weight)
        pair.train(same_route, steps=1)  # Its bias correction is that of a first step.


@on_ranks(2)
def test_a_rank_may_meet_no_parameter_at_all(topology):
    def loss_of(model, step, micro, rank):
        return torch.zeros(()) if rank else same_route(model, step, micro, rank)

    for stage in STAGES:
        Pair(Routed(), settings(stage, 1), topology).train(loss_of, steps=2)


@on_ranks(2)
def test_uneven_evaluation_counts_each_sample_once(topology):
    samples = torch.cat([inputs(0), inputs(1)])[:7]
    for stage in (2, 3):
        pair = Pair(Routed(), settings(stage), topology)
        engine = pair.train(steps=1)
        total = torch.zeros(2)
        with engine.join(), torch.inference_mode():
            for batch in samples.tensor_split([5])[topology.data.rank].split(2):
                total += torch.tensor([engine(batch) * len(batch), len(batch)])
        topology.data.all_reduce(total)
        assert total[1] == 7
        torch.testing.assert_close(total[0] / 7, pair.reference(samples))
        pair.train(steps=1)


@on_ranks(2)
def test_uniform_ranks_add_no_data_collective_and_few_votes(topology):
    units, micro_batches = 5, 2
    expected = {
        0: {"all_reduce": units},
        1: {"reduce_scatter": units, "all_gather": units},
        2: {"reduce_scatter": micro_batches * units, "all_gather": units},
        # Backward does not read the first layer's weight.
        3: {"reduce_scatter": micro_batches * units, "all_gather": micro_batches * (2 * units - 1)},
    }

    def step():
        for micro in range(micro_batches):
            engine.backward(same_route(engine, 0, micro, topology.data.rank))
            engine.step()

    for stage in STAGES:
        engine = start(Routed(), settings(stage, micro_batches), topology)
        for _ in range(3):
            started = collectives(topology, step)
            votes = sum(operation.group == "vote" for operation in started)
            data = Counter(op.kind for op in started if op.dtype == "torch.float32")
            assert data == expected[stage]
            with torch.no_grad():
                engine(inputs(0), [1])
        assert votes == {0: 3, 1: 3, 2: 5, 3: 9}[stage]


@on_ranks(2)
def test_stage_3_prefetches_one_unit_and_keeps_few(topology):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
    engine = start(model, settings(3, 1), topology)
    units, unsharded, open_gradients = engine._model.state.units, [], []

    def look(*_):
        unsharded.append(
            [i for i, unit in enumerate(units) if unit.parameters.unsharded is not None]
        )
        open_gradients.append(sum(unit.has_open_gradient for unit in units))

    def look_both_ways(layer, args, output):
        look()
        output.register_hook(look)

    for layer in model:
        layer.register_forward_hook(look_both_ways)
    for _ in range(2):
        unsharded.clear()
        engine.backward(engine(inputs(0)).sum())
        engine.step()
    assert unsharded[:7] == [[index] for index in range(1, 8)]
    assert unsharded[9:15] == [[index] for index in range(6, 0, -1)]
    assert max(open_gradients) == 0
    assert all(unit.parameters.unsharded is None for unit in units)


@on_ranks(2)
def test_a_tied_head_and_the_last_gradient_buffer_do_not_linger(topology):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6)))
    model[5].weight = model[0].weight
    engine = start(model, settings(3), topology)
    state, held = engine._model.state, []

    def look_in_backward(layer, args, output):
        output.register_hook(lambda _: held.append(state.units[0].parameters.unsharded is not None))

    model[1].register_forward_hook(look_in_backward)
    engine.backward(engine(inputs(0)).sum())
    assert held == [False] and not state.reductions._scatters


@on_ranks(2)
def test_training_goes_on_after_an_error_in_forward(topology):
    weights = train(start(Routed(), settings(3), topology))
    engine = start(Routed(), settings(3), topology)
    train(engine, steps=1)
    with pytest.raises(IndexError):
        engine(inputs(0), [0, 7])
    assert_same(train(engine, steps=2), weights)


@on_ranks(2)
def test_a_save_on_one_rank_is_an_error_on_all(topology, tmp_path):
    for stage in (0, 3):
        engine = start(Routed(), settings(stage), topology)
        with pytest.raises(RunError, match="different calls: step and save_checkpoint"):
            engine.save_checkpoint(tmp_path) if topology.data.rank == 0 else train(engine)


@on_ranks(2)
def test_all_ranks_start_the_same_collectives_in_the_same_order(topology):
    engine = start(Routed(), settings(3), topology)
    started = collectives(topology, lambda: train(engine, own_route))
    ours, theirs = topology.data.all_gather_object([(op.kind, op.elements) for op in started])
    assert ours == theirs


@on_ranks(2)
def test_one_engine_never_lends_its_shards_to_another(topology):
    policy, reference = (start(Routed(seed), settings(3), topology) for seed in (0, 1))
    with pytest.raises(RunError, match="different engines"), policy.join():
        if topology.data.rank:
            reference(inputs(0))


@on_ranks(2)
def test_backward_passes_through_another_engine_that_is_frozen(topology):
    judge = Routed(1).requires_grad_(False)
    sharded_judge = start(Routed(1), settings(3), topology).requires_grad_(False)
    pair = Pair(Routed().first, settings(3), topology)
    pair.train(lambda m, *at: (sharded_judge if m is pair.engine else judge)(m(inputs(*at))))
