"""engine.save_checkpoint and engine.load_checkpoint."""

import argparse
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import megazero
from megazero.errors import UsageError
from tests.engine.support import (
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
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
from tests.ranks import run_ranks

WARMUP = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 3, "total_num_steps": 9}}
FP16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 3}


def buffered(seed):
    model = Routed(seed)
    model.first.requires_grad_(False)
    model.register_buffer("noise", torch.rand(3))
    return model


@pytest.mark.parametrize(
    ("stage", "precision"), [(2, {"fp16": FP16}), (3, {"bf16": {"enabled": True}})]
)
@on_ranks(2)
def test_saving_changes_nothing_and_resuming_twice_is_exact(topology, stage, precision, tmp_path):
    config = settings(stage, 1, scheduler=WARMUP, **precision)
    unbroken = start(buffered(0), config, topology)
    engine = start(buffered(0), config, topology)
    engine.save_checkpoint(tmp_path)
    for seed in (1, 2):
        train(engine, own_route, steps=2)
        engine.save_checkpoint(tmp_path, client_state={"epoch": seed})
        engine = start(buffered(seed), config, topology)
        path = str(tmp_path / f"global_step{2 * seed}")
        assert engine.load_checkpoint(tmp_path) == (path, {"epoch": seed})
    assert_same(train(engine, own_route, steps=2), train(unbroken, own_route, steps=6))
    assert (engine.loss_scale, engine.get_lr()) == (unbroken.loss_scale, unbroken.get_lr())
    assert (engine.global_steps, engine.global_samples) == (6, unbroken.global_samples)


def lagging(model, step, micro, rank):
    """The same on every rank, and one branch has had fewer steps than the others."""
    return model(inputs(step, micro), [0, 1, 2] if step else [0, 1])


def _save_after_two_steps(folder):
    engine = start(Routed(), settings(3, 1, OFFLOAD_PARAM | OFFLOAD_OPTIMIZER), None)
    train(engine, lagging, steps=2)
    engine.save_checkpoint(folder, "two")


def _go_on(folder, stages):
    topology = megazero.Topology()
    for stage in stages:
        pair = Pair(Routed(), settings(0, 1), topology)
        pair.train(lagging, steps=2)
        pair.engine = start(
            Routed(seed=5), settings(stage, 1, {"reduce_bucket_size": 20}), topology
        )
        pair.engine.load_checkpoint(folder, "two")
        pair.train(lagging, steps=2)


def test_any_stage_and_number_of_ranks_loads_any_other(tmp_path):
    run_ranks(2, _save_after_two_steps, tmp_path)
    run_ranks(3, _go_on, tmp_path, (1, 3))
    _go_on(tmp_path, (0,))


@on_ranks(2)
def test_the_moments_of_a_parameter_that_was_frozen_since_are_kept(topology, tmp_path):
    pair = Pair(Routed(), settings(3, 1), topology)
    pair.train(steps=2).first.requires_grad_(False)
    pair.engine.save_checkpoint(tmp_path)
    pair.engine = start(buffered(1), settings(2, 1), topology)
    pair.engine.load_checkpoint(tmp_path, load_module_strict=False)
    pair.engine.first.requires_grad_(True)
    pair.train(same_route, steps=1)


def test_a_torch_scheduler_and_a_slower_rule_resume_exactly(tmp_path):
    def make(seed):
        return start(
            Routed(seed),
            settings(1, 1, optimizer=None),
            None,
            optimizer=torch.optim.NAdam,
            lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3]),
        )

    saved, loaded = make(0), make(1)
    train(saved, steps=2)
    saved.save_checkpoint(tmp_path)
    loaded.load_checkpoint(tmp_path)
    assert_same(train(loaded), train(saved))


def test_client_state_keeps_its_types_and_needs_no_pickle(tmp_path):
    engine = start(Routed(), settings(0), None)
    plain = {1: (2, None), "set": {3}, "args": argparse.Namespace(a=b"x"), "n": Counter("aab")}
    state = {**plain, "rng": torch.get_rng_state(), "array": np.arange(3), "best": float("inf")}
    engine.save_checkpoint(tmp_path, client_state=state)
    _, loaded = engine.load_checkpoint(tmp_path)
    assert torch.equal(loaded.pop("rng"), state["rng"])
    assert loaded.pop("array").tolist() == [0, 1, 2]
    assert loaded == plain | {"best": float("inf")}
    with pytest.raises(UsageError, match=r"client_state\['model'\] is a Linear"):
        engine.save_checkpoint(tmp_path, client_state={"model": nn.Linear(1, 1)})


def test_only_what_is_asked_for_is_loaded(tmp_path):
    saved = start(buffered(0), settings(1, 1, scheduler=WARMUP), None)
    weights = train(saved, steps=3)
    saved.save_checkpoint(tmp_path, "all")
    saved.save_checkpoint(tmp_path, "trained", save_latest=False, exclude_frozen_parameters=True)
    engine = start(buffered(1), settings(1, 1, scheduler=WARMUP), None)
    with pytest.raises(UsageError, match=r"no tensor first\.weight"):
        engine.load_checkpoint(tmp_path, "trained")
    assert engine.load_checkpoint(tmp_path, load_module_only=True)[0] == str(tmp_path / "all")
    assert_same(engine.full_state_dict(), weights)
    assert (engine.global_steps, engine.get_lr()) == (0, [0])


def test_a_damaged_latest_falls_back_aloud_and_never_to_fresh_weights(tmp_path, capsys):
    engine = start(Routed(), settings(1, 1), None)
    assert engine.load_checkpoint(tmp_path / "none") == (None, None)
    for _ in range(2):
        train(engine, steps=1)
        engine.save_checkpoint(tmp_path)
    (tmp_path / "global_step2" / "model_00000.safetensors").write_bytes(b"")
    assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "global_step1")
    assert "global_step2/model_00000.safetensors has 0 bytes" in capsys.readouterr().err
    with pytest.raises(UsageError, match="global_step2"):
        engine.load_checkpoint(tmp_path, "global_step2")
    (tmp_path / "global_step1" / "optimizer_00000.safetensors").unlink()
    with pytest.raises(UsageError, match="global_step2"):
        engine.load_checkpoint(tmp_path)
    with pytest.raises(UsageError, match="plain name"):
        engine.save_checkpoint(tmp_path, "../out")
