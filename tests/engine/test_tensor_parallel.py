"""The engine in a topology with tensor-parallel ranks."""

import pytest
import torch
from torch import nn

import megazero
from megazero.errors import RunError, UsageError
from tests.engine.support import (
    STAGES,
    WIDTH,
    Pair,
    Routed,
    inputs,
    on_ranks,
    same_route,
    settings,
    start,
    train,
)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(WIDTH, 2 * 6), nn.Linear(6, WIDTH, bias=False)
        self.last = nn.Linear(WIDTH, 1)
        self.group = None

    def split(self, group):
        self.group = group
        for param, dim, stride in (
            (self.up.weight, 0, 2),
            (self.up.bias, 0, 2),
            (self.down.weight, 1, 1),
        ):
            parts = param.data.chunk(stride * group.size, dim)[group.rank :: group.size]
            param.data = torch.cat(parts, dim)
            param.tensor_model_parallel = True
            param.partition_dim, param.partition_stride = dim, stride
        return self

    def forward(self, x):
        y = self.down(nn.functional.glu(self.up(x)))
        if self.group:
            total = y.detach().clone()
            self.group.all_reduce(total)
            y = y + (total - y.detach())
        return self.last(y).square().mean()


@on_ranks(4, tensor=2)
def test_a_group_without_rank_zero_takes_its_own_first_weights(topology):
    for stage in STAGES:
        model = Routed(seed=topology.data.rank)
        Pair(model, settings(stage, 1), topology, reference=Routed(seed=0)).train(steps=2)
    with megazero.zero.GatheredParameters(model.last.bias, modifier_rank=1):
        model.last.bias.data.fill_(topology.data.rank)
    with megazero.zero.GatheredParameters(model.last.bias):
        assert model.last.bias == 1


@on_ranks(4, tensor=2)
def test_split_parameters_equal_the_whole_ones(topology):
    for stage in (1, 3):
        model = Mlp().split(topology.tensor)
        Pair(model, settings(stage, 1), topology, reference=Mlp()).train(steps=2)


@on_ranks(2, tensor=2)
def test_copies_that_differ_are_refused(topology):
    with pytest.raises(UsageError, match=r"first\.weight differs between tensor-parallel ranks"):
        start(Routed(seed=topology.tensor.rank), settings(1), topology)

    def own_batch(model, step, micro, _):
        return same_route(model, step, micro, topology.tensor.rank)

    with pytest.raises(RunError, match="differs between tensor-parallel ranks, which hold copies"):
        train(start(Routed(), settings(1), topology), own_batch)


@on_ranks(2, tensor=2)
def test_sequence_parallel_copies_add_up_their_gradients(topology):
    model, reference = Routed(), Routed()
    for param in model.parameters():
        param.sequence_parallel = True
    engine = start(model, settings(1, 1), topology)
    engine.backward(engine(inputs(0).chunk(2)[topology.tensor.rank]) / 2)
    reference(inputs(0)).backward()
    grads = {name: param.grad for name, param in reference.named_parameters()}
    torch.testing.assert_close(engine.full_gradients(), grads)
