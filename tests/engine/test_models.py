"""Models as people write them."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import megazero
from megazero.errors import UsageError
from tests.engine.support import (
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    STAGES,
    WIDTH,
    Pair,
    Routed,
    assert_close,
    assert_same,
    inputs,
    on_ranks,
    settings,
    start,
    train,
)


class Opaque:
    def __init__(self, loss):
        self.get = lambda: loss


class ReturnsItsBias(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T, self.bias


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.embedding = nn.Embedding(11, WIDTH)
        self.frozen = nn.LayerNorm(WIDTH).requires_grad_(False)
        self.attention = nn.MultiheadAttention(WIDTH, 2)
        self.recurrent = nn.GRU(WIDTH, WIDTH)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.listed = nn.ParameterList([torch.randn(2), torch.randn(WIDTH), torch.zeros(0, WIDTH)])
        self.unbiased = ReturnsItsBias(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, x):
        x = self.embedding(x.argmax(1) % 11) + x[:, self.order] + self.shift
        x = checkpoint(self.frozen, x * self.scale, use_reentrant=False)
        x = self.normed(self.recurrent(self.attention(x, x, x)[0])[0])
        x, bias = self.unbiased(x * self.listed[1] + self.listed[0].sum() + self.listed[2].sum())
        return {"out": [Opaque(self.head(x + bias).logsumexp(1).mean())]}


def two_forwards(model, step, micro, rank):
    return sum(model(inputs(step, micro, rank, n))["out"][0].get() for n in range(2))


@on_ranks(3)
def test_tied_frozen_scalar_and_borrowed_parameters_equal_one_process(topology):
    for stage, zero in ((0, {}), (2, {}), (3, {}), (3, {"reduce_bucket_size": 10**6})):
        engine = Pair(Awkward(), settings(stage, 1, zero), topology).train(two_forwards, steps=2)
        assert list(engine.full_state_dict()) == list(Awkward().state_dict())


@on_ranks(2)
def test_an_empty_layer_trains_as_a_no_op(topology):
    class WithEmptyHead(Routed):
        def forward(self, x):
            return super().forward(x) + self.head(x).sum()

    for stage in STAGES:
        model = WithEmptyHead()
        model.head = nn.Linear(WIDTH, 1, bias=False)
        model.head.weight = nn.Parameter(torch.zeros(0, WIDTH))
        Pair(model, settings(stage, 1), topology).train(steps=2)
        assert model.head.weight.shape == (0, WIDTH)


@on_ranks(2)
def test_a_sharded_parameter_knows_its_shape_and_refuses_its_values(topology):
    model = Routed()
    train(start(model, settings(3), topology), steps=1)
    weight = model.last.weight
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.numel(), weight.dtype) == ((1, WIDTH), WIDTH, torch.float32)
    assert "Sharded" in repr(weight)
    assert model.to("cpu").float() is model
    model.zero_grad()
    for read in (
        *(torch.sum, torch.Tensor.tolist, lambda w: w.half().sum(), copy.deepcopy, pickle.dumps),
        *(lambda w: w.data.zero_(), lambda w: w[0], lambda w: w.T, lambda w: torch.cat([w, w])),
        *(lambda w: w.detach().numpy(), nn.init.zeros_),
        lambda _: torch.save(model.last.state_dict(), io.BytesIO()),
    ):
        with pytest.raises(UsageError, match=r"last\.weight is sharded"):
            read(weight)


@on_ranks(2)
def test_parameters_may_be_frozen_and_thawed_after_initialize(topology):
    for stage in STAGES:
        model = Routed()
        model.first.requires_grad_(False)
        pair = Pair(model, settings(stage, 1), topology)
        frozen = pair.train(steps=1)._model.state.units[0]
        assert not frozen.state and "gradients" not in vars(frozen)
        for each in (model, pair.reference):
            each.first.requires_grad_(True)
            each.branches[1].weight.requires_grad_(False)
        pair.train(steps=2)


@on_ranks(2)
def test_a_gradient_penalty_equals_one_process(topology):
    def loss_of(model, step, micro, rank):
        x = inputs(step, micro, rank).requires_grad_()
        loss = model(x)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    Pair(Routed(), settings(3), topology).train(loss_of)


@on_ranks(2)
def test_compiled_blocks_equal_one_process(topology):
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0) for _ in range(2)]
    model = nn.Sequential(*blocks, nn.Linear(WIDTH, 1))
    pair = Pair(model, settings(3, 1, {"reduce_bucket_size": 10**6}), topology)
    graphs = []
    for block in blocks:
        block.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    pair.train(lambda model, *place: model(inputs(*place)).square().mean(), steps=2)
    assert 1 <= len(graphs) <= 2


@on_ranks(2)
def test_edits_inside_gathered_parameters_are_kept(topology):
    for stage, zero in ((1, OFFLOAD_OPTIMIZER), (3, {}), (3, OFFLOAD_PARAM)):
        model = Routed()
        pair = Pair(model, settings(stage, 1, zero), topology)
        pair.train(steps=1)
        with megazero.zero.GatheredParameters(model.first.parameters(), modifier_rank=1):
            assert_close(model.first.state_dict(), pair.reference.first.state_dict())
            model.first.weight.data[3:9] = 0.1 * topology.data.rank
        with megazero.zero.GatheredParameters(model.last.bias):
            model.last.bias.data = torch.ones(1)
        pair.reference.first.weight.data[3:9] = 0.1
        pair.reference.last.bias.data.fill_(1)
        pair.train(steps=1)
        with (
            pytest.raises(UsageError, match=r"first\.bias was changed.*modifier_rank=0"),
            megazero.zero.GatheredParameters([model.first.bias]),
        ):
            model.first.bias.data.fill_(topology.data.rank)


@on_ranks(2)
def test_in_bf16_an_edit_reaches_the_master_and_a_read_leaves_it(topology):
    config = settings(1, bf16={"enabled": True})
    engine = start(Routed(), config, topology)
    with megazero.zero.GatheredParameters(engine.parameters(), modifier_rank=0):
        pass
    assert_same(engine.full_state_dict(), Routed().state_dict())
    loaded = Routed(seed=1).bfloat16().float()
    engine = start(Routed().bfloat16(), config, topology)
    engine.module.load_state_dict(loaded.state_dict())
    assert_same(train(engine, steps=1), train(start(loaded, config, topology), steps=1))


@on_ranks(2)
def test_a_parameter_used_inside_gathered_parameters_gets_its_gradient(topology):
    def loss_of(model, step, micro, rank):
        loss = model(inputs(step, micro, rank))
        with megazero.zero.GatheredParameters(model.first.weight):
            return loss + model.first.weight.square().sum()

    Pair(Routed(), settings(3), topology).train(loss_of, steps=2)


@on_ranks(2)
def test_buffers_start_from_the_first_rank_and_follow_the_precision(topology):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    model[1].running_mean.fill_(topology.data.rank + 1)
    model.register_buffer("inv_freq", torch.rand(3), persistent=False)
    engine = start(model, settings(3, bf16={"enabled": True}), topology)
    assert model[1].running_mean.tolist() == [1] * WIDTH
    assert model.inv_freq.dtype == torch.float32
    weights = train(engine, lambda m, *place: m(inputs(*place).bfloat16()).sum(), steps=1)
    first, second = topology.data.all_gather(weights["1.running_mean"].float())
    assert torch.equal(first, second)
    assert weights["1.num_batches_tracked"] == 2


@on_ranks(2)
def test_a_copy_of_a_gathered_model_is_a_plain_model(topology):
    engine = start(Routed(), settings(3), topology)
    with megazero.zero.GatheredParameters(engine.parameters()):
        snapshot = copy.deepcopy(engine.module)
    train(engine, steps=1)
    assert snapshot(inputs(0)) == Routed()(inputs(0)) != engine(inputs(0))


@on_ranks(2)
def test_a_pickle_of_a_gathered_model_is_a_plain_model(topology):
    for stage in (1, 3):
        engine = start(Routed(), settings(stage), topology)
        with megazero.zero.GatheredParameters(engine.parameters()):
            pickled = pickle.dumps(engine.module)
        assert b"megazero." not in pickled and b"ds_id" not in pickled
        assert pickle.loads(pickled)(inputs(0)) == Routed()(inputs(0))


@on_ranks(2)
def test_a_forward_that_edits_a_sharded_parameter_is_refused(topology):
    engine = start(nn.Embedding(5, WIDTH, max_norm=1.0), settings(3), topology)
    with pytest.raises(UsageError, match="parameter weight in place"):
        engine(torch.arange(3))
