"""Optimizers, schedulers, clipping and precision."""

import functools
import math

import pytest
import torch
from torch import nn, optim

import megazero
from megazero.errors import RunError, UsageError
from tests.engine.support import (
    OFFLOAD_OPTIMIZER,
    STAGES,
    Pair,
    Routed,
    assert_same,
    inputs,
    on_ranks,
    same_route,
    settings,
    start,
    train,
)

SGD = {"type": "SGD", "params": {"lr": 0.1}}


class SignMomentum(optim.Optimizer):
    """Somebody's own optimizer, with a step count that is a plain integer."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                state["step"] = state.get("step", 0) + 1
                state["mean"] = state.get("mean", 0) * 0.9 + param.grad
                param -= group["lr"] / state["step"] * self.direction(state["mean"])

    def direction(self, mean):
        return mean.tanh()


class Normalised(SignMomentum):
    def direction(self, mean):
        return mean / mean.norm()


ELEMENTWISE = (
    functools.partial(optim.Adam, eps=1e-3),
    functools.partial(optim.Adam, eps=1e-3, weight_decay=0.1, amsgrad=True),
    functools.partial(optim.SGD, momentum=0.9, dampening=0.2, weight_decay=0.1),
    functools.partial(optim.Adagrad, initial_accumulator_value=0.3, lr_decay=0.1),
    functools.partial(optim.RMSprop, eps=1e-3, momentum=0.5, centered=True),
    functools.partial(optim.NAdam, eps=1e-3),
    *(optim.RAdam, optim.Adadelta, optim.ASGD, SignMomentum),
)


def grouped(kind, model):
    matrices = [param for param in model.parameters() if param.dim() > 1]
    vectors = [param for param in model.parameters() if param.dim() == 1]
    return kind([{"params": matrices}, {"params": vectors, "lr": 0.03}], lr=0.01)


@on_ranks(2)
def test_a_callers_elementwise_optimizer_groups_and_scheduler_work(topology):
    def sometimes_unused(model, step, micro, rank):
        return model(inputs(step, micro, rank), [0, 1] if step else [1, 2])

    for index, kind in enumerate(ELEMENTWISE):
        config = settings(1 + index % 3, 1, OFFLOAD_OPTIMIZER if index % 2 else {}, optimizer=None)
        pair = Pair(Routed(), config, topology, make_optimizer=functools.partial(grouped, kind))
        pair.engine.lr_scheduler = optim.lr_scheduler.ExponentialLR(pair.engine.optimizer, 0.5)
        scheduler = optim.lr_scheduler.ExponentialLR(pair.optimizer, 0.5)
        for _ in range(3):
            pair.train(sometimes_unused, steps=1)
            scheduler.step()


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.Adafactor, optim.SparseAdam, Normalised])
def test_other_optimizers_are_refused_by_name(kind):
    model = Routed()
    with pytest.raises(UsageError, match=f"the optimizer {kind.__name__} cannot be sharded"):
        start(model, settings(3), None, optimizer=kind(model.parameters(), lr=0.1))
    train(start(model, settings(3), None), steps=1)


@pytest.mark.parametrize(
    ("section", "kind"),
    [
        ({"type": "Adam", "params": {"weight_decay": 0.1}}, optim.AdamW),
        ({"type": "Adam", "params": {"weight_decay": 0.1, "adam_w_mode": False}}, optim.Adam),
        ({"type": "SGD", "params": {"momentum": 0.9, "nesterov": True}}, optim.SGD),
        ({"type": "Adagrad", "params": {"initial_accumulator_value": 0.1}}, optim.Adagrad),
    ],
)
def test_the_configurations_optimizer_is_pytorchs(section, kind):
    pair = Pair(Routed(), settings(2, optimizer=section), None)
    params = {key: value for key, value in section["params"].items() if key != "adam_w_mode"}
    pair.optimizer = kind(pair.reference.parameters(), **params)
    pair.train()


@pytest.mark.parametrize(
    ("kind", "params", "rates"),
    [
        ("WarmupLR", {}, [0, 0, 0.05, 0.1 * math.log(3, 4), 0.1, 0.1, 0.1]),
        (
            "WarmupDecayLR",
            {"warmup_type": "linear", "warmup_max_lr": 0.4, "total_num_steps": 6},
            [0, 0, 0.1, 0.2, 0.3, 0.4, 0.2, 0, 0],
        ),
        (
            "WarmupCosineLR",
            {"warmup_type": "linear", "cos_min_ratio": 0.2, "total_num_steps": 6},
            [0, 0, 0.025, 0.05, 0.075, 0.06, 0.02, 0.02],
        ),
    ],
)
def test_the_warm_up_schedulers_give_deepspeeds_rates(kind, params, rates):
    scheduler = {"type": kind, "params": {"warmup_num_steps": 4, **params}}
    config = settings(0, 1, optimizer=SGD, scheduler=scheduler, gradient_clipping=0)
    engine = start(nn.Linear(1, 1, bias=False), config, None)
    for rate in rates:
        before = engine.weight.item()
        train(engine, lambda model, *_: model(torch.ones(1)), steps=1)
        assert before - engine.weight.item() == pytest.approx(rate, abs=1e-6)


@on_ranks(2)
def test_clipping_at_one_makes_the_update_as_long_as_the_rate(topology):
    for stage in STAGES:
        model = nn.Linear(100, 1, bias=False)
        engine = start(model, settings(stage, optimizer=SGD, gradient_clipping=1.0), topology)
        before = engine.full_state_dict()["weight"]
        after = train(engine, lambda model, *_: model(torch.ones(100)), steps=1)["weight"]
        assert engine.get_global_grad_norm() == pytest.approx(10)
        assert engine.get_grad_norms() == {"weight": pytest.approx(10)}
        assert (after - before).norm() == pytest.approx(0.1, rel=1e-5)


@on_ranks(2)
def test_bf16_stages_agree_and_are_as_near_to_fp32_as_one_process(topology):
    def gradients(model):
        for micro in range(2):
            for rank in range(2):
                (same_route(model, 0, micro, rank) / 4).backward()
        return torch.cat([param.grad.flatten().float() for param in model.parameters()])

    exact, plain, norms = gradients(Routed()), gradients(Routed().bfloat16()), []
    for stage in STAGES:
        config = settings(stage, optimizer=SGD, bf16={"enabled": True}, gradient_clipping=0)
        engine = start(Routed(), config, topology)
        for micro in range(2):
            engine.backward(same_route(engine, 0, micro, topology.data.rank))
            if micro:
                got = torch.cat([grad.flatten() for grad in engine.full_gradients().values()])
            engine.step()
        assert (got - exact).norm() <= 2 * (plain - exact).norm()
        train(engine, steps=2)
        norms.append(engine.get_global_grad_norm())
    assert norms == pytest.approx([norms[0]] * 4, rel=1e-5)


@on_ranks(2)
def test_bf16_gradients_accumulate_in_fp32(topology):
    for stage in (0, 2):
        config = settings(stage, 512, optimizer=SGD, bf16={"enabled": True})
        engine = start(nn.Linear(1, 1, bias=False), config, topology)
        train(engine, lambda model, *_: 512 * model(torch.ones(1).bfloat16()), steps=1)
        assert engine.get_global_grad_norm() == 512


def with_infinity(model, step, micro, rank):
    loss = same_route(model, step, micro, rank)
    with megazero.zero.GatheredParameters(model.branches[1].bias):
        return loss + model.branches[1].bias[0] * (math.inf if rank else 0)


@on_ranks(2)
def test_an_infinity_on_one_rank_skips_the_step_on_all(topology):
    for stage in STAGES:
        scheduler = {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-3}}
        config = settings(stage, 1, bf16={"enabled": True}, scheduler=scheduler)
        sound, engine = (start(Routed(), config, topology) for _ in range(2))
        before = train(engine, steps=1)
        assert_same(train(engine, with_infinity, steps=1), before)
        assert engine.skipped_steps == 1
        engine.global_steps = 1
        assert_same(train(engine, steps=2), train(sound, steps=3))


def test_a_run_of_skipped_steps_is_reported_and_names_the_parameter(capsys):
    engine = start(Routed(), settings(2, 1), None)
    with pytest.raises(RunError, match=r"10 skipped steps.*branches\.1\.bias"):
        train(engine, lambda model, *_: with_infinity(model, 0, 0, 1), steps=11)
    assert capsys.readouterr().err.count("was skipped") == 10


@on_ranks(2)
def test_the_fp16_loss_scale_falls_until_steps_succeed(topology):
    fp16 = {"enabled": True, "initial_scale_power": 22, "hysteresis": 1, "auto_cast": True}
    engine = start(Routed(), settings(3, 1, fp16=fp16), topology)
    while engine.skipped_steps == engine.global_steps:
        train(engine, lambda model, *_: model(inputs(0)), steps=1)
    assert 0 < engine.skipped_steps < 10
    assert engine.loss_scale == 2 ** (22 - engine.skipped_steps)
    reference = Routed()
    reference(inputs(0)).backward()
    norm = nn.utils.get_total_norm([param.grad for param in reference.parameters()])
    assert engine.get_global_grad_norm() == pytest.approx(float(norm), rel=5e-3)
