"""Whatever a module or an optimizer keeps, and wherever, survives a step and a checkpoint."""

import argparse

import numpy as np
import pytest
import torch
from torch import nn

import megazero
from megazero.zero import GatheredParameters
from tests.engine.support import (
    STAGES,
    Pair,
    Routed,
    assert_close,
    assert_same,
    on_ranks,
    settings,
    start,
    train,
)

BF16 = {"bf16": {"enabled": True}}


def without_optimizer(stage, **rest):
    return {key: value for key, value in settings(stage, **rest).items() if key != "optimizer"}


@on_ranks(2)
def test_a_moving_average_that_is_written_through_data_is_saved(topology, tmp_path):
    want = {name: x.bfloat16().float() for name, x in Routed(1).state_dict().items()}
    for stage in STAGES:
        average = start(Routed(), without_optimizer(stage, **BF16), topology)
        for name, param in average.module.named_parameters():
            with GatheredParameters(param, enabled=stage == 3):
                param.data.copy_(want[name])
        average.save_checkpoint(tmp_path, stage)
        assert_same(average.full_state_dict(), want)
        loaded = start(Routed(2), without_optimizer(3 - stage, **BF16), topology)
        loaded.load_checkpoint(tmp_path, stage)
        assert_same(loaded.full_state_dict(), want)


@on_ranks(2)
def test_a_write_to_a_frozen_parameter_in_bf16_is_saved(topology):
    model = Routed()
    engine = start(model, settings(2, **BF16), topology, optimizer=torch.optim.SGD)
    model.last.bias.requires_grad_(False)
    model.last.bias.data.fill_(0.5)
    assert train(engine, steps=1)["last.bias"].tolist() == [0.5]


class Counting(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.seen = {"calls": 0, "sum": torch.zeros(width), "kind": torch.float32}

    def forward(self, x):
        self.seen = self.seen | {"calls": self.seen["calls"] + 1, "sum": self.seen["sum"] + 1}
        return super().forward(x) / self.seen["calls"]

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class CountingInATensor(Counting):
    def get_extra_state(self):
        return torch.tensor(self.seen["calls"])

    def set_extra_state(self, state):
        self.seen["calls"] = int(state)


@on_ranks(2)
def test_a_modules_extra_state_is_restored(topology, tmp_path):
    def build(seed):
        model = Routed(seed)
        model.branches[0], model.branches[1] = Counting(12), CountingInATensor(12)
        return model

    first = start(build(0), settings(3), topology)
    train(first, steps=1)
    first.save_checkpoint(tmp_path)
    second = start(build(1), settings(1), topology)
    second.load_checkpoint(tmp_path)
    seen = second.module.branches[0].seen
    assert (seen["calls"], seen["sum"].tolist(), seen["kind"]) == (2, [2] * 12, torch.float32)
    want, got = train(first, steps=1), train(second, steps=1)
    assert want.pop("branches.0._extra_state")["calls"] == 4
    assert got.pop("branches.0._extra_state")["calls"] == 4
    assert_close(got, want)


class Overriding(Routed):
    def state_dict(self, *args, **kwargs):
        return {name: x.detach() for name, x in super().state_dict().items()} | {"span": range(3)}


def test_an_override_of_state_dict_costs_no_checkpoint(tmp_path, capsys):
    topology = megazero.Topology()
    first, second = (start(Overriding(seed), settings(3), topology) for seed in range(2))
    first.save_checkpoint(tmp_path)
    assert "the checkpoint lacks the module's span" in capsys.readouterr().err
    second.load_checkpoint(tmp_path)
    weights = second.full_state_dict()
    assert weights.pop("span") == range(3)
    assert_same(weights, Routed().state_dict())


class CountingAdam(torch.optim.Optimizer):
    """It has one count for all parameters, in the `place` where some real optimizer has it."""

    def __init__(self, params, place):
        super().__init__(params, {"lr": 1e-2})
        self.place, self.k, self.helper = place, 0, argparse.Namespace(k=np.int64(0))

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        holder = {"group": group, "attribute": vars(self), "state": self.state}
        holder |= {"defaults": self.defaults, "helper": vars(self.helper)}
        holder[self.place]["k"] = k = holder[self.place].get("k", 0) + 1
        for number, param in ((n, p) for n, g in enumerate(self.param_groups) for p in g["params"]):
            state = self.state[param]
            mean = state.setdefault("mean", torch.zeros_like(param)).lerp_(param.grad, 0.1)
            square = state.setdefault("square", torch.zeros_like(param)).lerp_(param.grad**2, 0.05)
            scale = (square / (1 - 0.95**k)).sqrt() + 1e-3
            param.addcdiv_(mean / (1 - 0.9**k), scale, value=-group["lr"] / (1 + number))


@pytest.mark.parametrize("place", ["group", "attribute", "state", "defaults", "helper"])
@on_ranks(2)
def test_an_optimizer_that_counts_its_own_steps_trains_and_resumes(topology, place, tmp_path):
    def adam(model):
        groups = [{"params": [p for p in model.parameters() if p.dim() == n]} for n in (2, 1)]
        return CountingAdam(groups, place)

    pair = Pair(Routed(), without_optimizer(3), topology, make_optimizer=adam)
    pair.train(steps=2).save_checkpoint(tmp_path)
    model = Routed(1)
    pair.engine = start(model, without_optimizer(1), topology, optimizer=adam(model))
    pair.engine.load_checkpoint(tmp_path)
    pair.train(steps=2)


@on_ranks(1)
def test_client_state_takes_a_scripts_arguments_with_their_device(topology, tmp_path):
    state = {"args": argparse.Namespace(device=torch.device("cuda", 1), dtype=torch.bfloat16)}
    engine = start(Routed(), settings(1), topology)
    engine.save_checkpoint(tmp_path, client_state=state)
    assert engine.load_checkpoint(tmp_path)[1] == state
