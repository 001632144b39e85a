"""Parameters of no dimensions, in a wrapped model."""

import torch
from torch import nn

import megazero
from tests.engine.support import Pair, Routed, assert_same, on_ranks, settings, start, train


class Scaled(Routed):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.offset = nn.Parameter(torch.tensor(0.25), requires_grad=False)

    def forward(self, x):
        return super().forward(x * self.temperature + self.offset) * self.temperature.exp()


@on_ranks(4, tensor=2)
def test_a_scalar_is_built_trained_edited_and_resumed(topology, tmp_path):
    with megazero.zero.Init(topology=topology):
        model = Scaled()
    pair = Pair(model, settings(3), topology, reference=Scaled())
    engine = pair.train(steps=2)
    with torch.no_grad(), megazero.zero.GatheredParameters(model.temperature, modifier_rank=0):
        for each in (model, pair.reference):
            each.temperature.fill_(0.75)
    pair.train(steps=1)
    engine.save_checkpoint(tmp_path)

    pair.engine = start(Scaled(), settings(1), topology)
    pair.engine.load_checkpoint(tmp_path)
    assert_same(pair.engine.full_state_dict(), engine.full_state_dict())
    pair.train(steps=1)

    half = start(Scaled(), settings(3, bf16={"enabled": True}), topology)
    weights = train(half, steps=1)
    assert weights["temperature"].shape == () and weights["temperature"] != 0.5
    assert weights["offset"] == 0.25
