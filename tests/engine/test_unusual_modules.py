"""Modules that look at, wrap or differentiate their parameters in ways of their own."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import megazero
from megazero.errors import UsageError
from tests.engine.support import STAGES, WIDTH, Pair, Routed, assert_same, on_ranks, settings, start


@pytest.mark.parametrize("late", [False, True])
@on_ranks(2)
def test_weight_norm_under_init_equals_one_process(topology, late):
    def build():
        model = Routed()
        # A late one's weight has been sharded since it was made.
        layer = model.first if late else nn.Linear(WIDTH, WIDTH)
        model.first = parametrizations.weight_norm(layer)
        return model

    with megazero.zero.Init(topology=topology):
        model = build()
    Pair(model, settings(3), topology, build()).train()


@on_ranks(2)
def test_a_sharded_model_may_ask_for_another_memory_format(topology):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Conv2d(2, 2, 3) for _ in range(2)))

    with megazero.zero.Init(topology=topology):
        model = build()
    engine = start(model.to(memory_format=torch.channels_last), settings(3), topology)
    assert_same(engine.full_state_dict(), build().state_dict())


@on_ranks(2)
def test_a_sharded_model_prints_and_lists_its_state(topology):
    model = Routed()
    model.named = nn.ParameterDict({"gain": nn.Parameter(torch.ones(5, 7))})
    model.listed = nn.ParameterList([torch.ones(3)])
    want = {name: (x.shape, x.dtype) for name, x in model.state_dict().items()}
    engine = start(model, settings(3), topology)
    assert "5x7" in str(engine) and "(12, 12)" in f"{model.first.weight}"
    assert {name: (x.shape, x.dtype) for name, x in model.state_dict().items()} == want
    assert (model.first.weight.ds_shape, model.first.weight.ds_numel) == ((12, 12), 144)


class TiledLoss(torch.autograd.Function):
    """Runs the head's backward tile by tile, so that all logits never exist at once."""

    @staticmethod
    def forward(ctx, x, head):
        grads, total = [], 0
        for tile in x.detach().chunk(2):
            with torch.enable_grad():
                loss = head(tile.requires_grad_()).square().sum() / len(x)
            loss.backward()
            grads.append(tile.grad)
            total += loss.detach()
        ctx.save_for_backward(torch.cat(grads))
        return total

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad, None


class Tiled(Routed):
    def forward(self, x):
        x = self.first(x)
        for branch in self.branches:
            x = x + torch.tanh(branch(x))
        return TiledLoss.apply(x, self.last)


@on_ranks(2)
def test_a_backward_within_the_forward_equals_one_process(topology):
    for stage in STAGES:
        pair = Pair(Tiled(), settings(stage), topology, Routed())
        pair.train(steps=1)
        with torch.no_grad():
            pair.engine.module(torch.ones(4, WIDTH))  # This adds a gradient, as in PyTorch.
        pair.engine.zero_grad()
        with torch.no_grad():  # An evaluation through the engine adds none.
            pair.engine(torch.ones(4, WIDTH))
        pair.train(steps=2)


@on_ranks(2)
def test_dtensor_parameters_are_refused_by_name(topology):
    from torch.distributed.tensor import init_device_mesh, parallel  # noqa: TID251

    model = Routed()
    styles = {"first": parallel.ColwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), styles)
    with pytest.raises(UsageError, match=r"first\.weight is a DTensor"):
        start(model, settings(2), topology)


@on_ranks(1)
def test_a_model_that_deepspeed_itself_has_sharded_is_refused_with_advice(topology):
    model = Routed()
    weight = model.first.weight  # As from_pretrained leaves it, under a live HfDeepSpeedConfig.
    weight.ds_tensor, weight.data = weight.data.flatten(), torch.empty(0)
    with pytest.raises(UsageError, match=r"first\.weight.*replace_deepspeed\(\)"):
        start(model, settings(3), topology)
