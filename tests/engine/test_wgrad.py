"""Gradients that go straight into the flat buffer are autograd's."""

import copy
import math
import pickle
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from megazero.engine import wgrad
from megazero.sharding.parameter import ShardedParam
from megazero.zero.buffer_pool import BufferPool
from tests.engine.support import WIDTH, assert_close, assert_same, on_ranks, settings, start, train


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(32, WIDTH, padding_idx=1)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, 32, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens, how="plain"):
        x = embedded = self.table(tokens)
        for block in (*self.blocks, self.blocks[0]):
            if how in ("reentrant", "recomputed"):
                x = checkpoint(block, x, use_reentrant=how == "reentrant").tanh()
            else:
                x = block(x).tanh_()
        chunks = x.split(1) if how == "chunked" else [x]
        loss = sum(self.head(chunk).square().mean() for chunk in chunks)
        if how == "penalty":
            loss = loss + torch.autograd.grad(loss, embedded, create_graph=True)[0].square().sum()
        if how == "nested":  # Within the engine's backward, and it must add nothing.
            probe = self.blocks[1](leaf := x.detach().requires_grad_()).sum()
            x.register_hook(lambda grad: grad + torch.autograd.grad(probe, leaf)[0])
        return loss


def loss_of(how):
    def loss(model, step, micro, rank):
        torch.manual_seed(hash((step, micro, rank)) % 2**31)
        return model(torch.randint(6, (2, 8)), how)  # With repeats and padding.

    return loss


def engine_for(topology, stage, *, fused=True):
    with mock.patch.object(wgrad, "_WORTH_FUSING", 0 if fused else math.inf):
        return start(Tied(), settings(stage), topology)


def copied_shapes(engine):
    """Of the gradients that autograd has made in a step."""
    real = ShardedParam.add_gradient
    with mock.patch.object(ShardedParam, "add_gradient", autospec=True, side_effect=real) as spy:
        train(engine, loss_of("plain"), steps=1)
    return {tuple(call.args[1].shape) for call in spy.call_args_list}


@on_ranks(2)
def test_the_weights_equal_those_from_autograds_gradients(topology):
    for stage in (2, 3):
        fused, plain = (engine_for(topology, stage, fused=each) for each in (True, False))
        for how in ("plain", "chunked", "recomputed", "nested"):
            assert_same(train(fused, loss_of(how), 1), train(plain, loss_of(how), 1))
        # These reorder a sum: a mispredicted reduction takes the head's part early, and a second
        # derivative's terms come last, through autograd.
        for how in ("reentrant", "penalty"):
            assert_close(train(fused, loss_of(how), 1), train(plain, loss_of(how), 1))


@on_ranks(2)
def test_autograd_makes_only_the_gradients_that_somebody_sees(topology):
    engine = engine_for(topology, 2)
    assert copied_shapes(engine) == {(WIDTH,)}
    engine.module.head.weight.register_hook(torch.zeros_like)
    assert copied_shapes(engine) == {(WIDTH,), (32, WIDTH)}
    for twin in (copy.deepcopy(engine.module), pickle.loads(pickle.dumps(engine.module.blocks))):
        linear = next(module for module in twin.modules() if type(module) is nn.Linear)
        linear(torch.ones(1, WIDTH)).sum().backward()
        assert torch.equal(linear.weight.grad, torch.ones(WIDTH, WIDTH))


@on_ranks(2)
def test_the_head_is_released_before_its_gradient_is_allocated(topology):
    engine, real, held = engine_for(topology, 3), BufferPool.empty, []
    unit = engine._model.coordinator.places[engine.module.head.weight][0]

    def empty(pool, size, dtype):
        if size == unit.layout.size:
            held.append(unit.parameters.unsharded is not None)
        return real(pool, size, dtype)

    with mock.patch.object(BufferPool, "empty", empty):
        train(engine, loss_of("plain"), steps=1)
    assert held == [False] * 8  # Per micro-batch: three all-gathers, and the gradient.


@on_ranks(1)
def test_a_small_bucket_is_raised_to_the_largest_parameter(topology):
    engine = start(Tied(), settings(3, 1, {"reduce_bucket_size": 1}), topology)
    assert [len(unit.sharded_params) for unit in engine._model.state.units] == [1, 2, 2]
