"""zero.Init."""

import pytest
import torch
from torch import nn

import megazero
from megazero.errors import UsageError
from megazero.zero.dynamic.guard import Sharded
from tests.engine.support import WIDTH, Pair, Routed, assert_same, on_ranks, settings, start


def whole_count(model):
    return sum(not isinstance(param, Sharded) for param in model.parameters())


def initialised_late(seed, counts):
    torch.manual_seed(seed)
    model = nn.Sequential()
    for _ in range(6):
        model.append(nn.Linear(WIDTH, WIDTH))
        counts.append(whole_count(model))
    view = model[0].bias.data
    for layer in model:
        nn.init.orthogonal_(layer.weight)
        counts.append(whole_count(model))
    view += 1
    model[1].bias.data = torch.stack([layer.bias for layer in model]).sum(0).detach()
    model.append(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True), 2)
    )
    return model


@on_ranks(3)
def test_the_model_is_never_whole_and_has_the_first_ranks_weights(topology):
    counts = []
    with megazero.zero.Init(topology=topology):
        model = initialised_late(topology.data.rank, counts)
    assert max(counts) <= 3
    assert whole_count(model) == 0
    assert model[2].weight.shape == (WIDTH, WIDTH)
    with pytest.raises(UsageError, match=r"parameter 6\.layers\.1\.linear2\.bias is sharded"):
        model[6].layers[1].linear2.bias.sum()
    engine = megazero.initialize(model=model, config=settings(3))[0]
    assert engine.topology is topology
    assert_same(engine.full_state_dict(), initialised_late(0, []).state_dict())


@on_ranks(2)
def test_ranks_with_seeds_of_their_own_train_the_first_ones_model(topology):
    for stage in (1, 3):
        with megazero.zero.Init(topology=topology):
            model = Routed(seed=topology.data.rank)
        Pair(model, settings(stage), topology, reference=Routed(seed=0)).train(steps=1)


@on_ranks(2)
def test_a_built_module_is_sharded_and_edited(topology):
    model, reference = Routed(), Routed()
    megazero.zero.Init(model, topology=topology)
    assert whole_count(model) == 0
    with megazero.zero.GatheredParameters(model.first.parameters(), modifier_rank=1):
        model.first.bias.data.fill_(topology.data.rank)
    reference.first.bias.data.fill_(1)
    assert_same(start(model, settings(3), topology).full_state_dict(), reference.state_dict())


@on_ranks(2)
def test_ranks_that_build_different_models_are_told(topology):
    with (
        pytest.raises(UsageError, match=r"weight of shape \(3, 2\).*rank 1 at weight of shape \(4"),
        megazero.zero.Init(topology=topology),
    ):
        nn.Linear(2, 3 + topology.data.rank)
    assert whole_count(nn.Linear(2, 2)) == 2


@pytest.mark.parametrize("arguments", [{"remote_device": "nvme"}, {"mpu": object()}])
def test_what_init_lacks_is_refused(arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        megazero.zero.Init(**arguments)
