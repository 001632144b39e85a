"""What initialize takes, and what it refuses."""

import argparse
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import megazero
from megazero.errors import UsageError
from tests.engine.support import Routed, inputs, on_ranks, settings, start, train


def test_importing_megazero_does_not_import_torch():
    script = "import sys, megazero; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert all(hasattr(megazero, name) for name in megazero.__all__)


@on_ranks(2)
def test_a_deepspeed_script_gets_its_loader_optimizer_and_scheduler(topology, tmp_path):
    path = tmp_path / f"{topology.data.rank}.json"
    zero = {"stage": 3, "reduce_bucket_size": 5e8, "stage3_prefetch_bucket_size": "auto"}
    batch = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}
    path.write_text(json.dumps({**batch, "zero_optimization": zero}))
    parser = megazero.add_config_arguments(argparse.ArgumentParser())
    model = Routed()
    engine, optimizer, loader, scheduler = megazero.initialize(
        parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)]),
        model,
        optimizer=lambda params: torch.optim.SGD(params, lr=1.0),
        model_parameters=model.last.parameters(),
        training_data=list(range(8)),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    )
    epochs = [topology.data.all_gather(torch.cat(list(loader))).flatten().tolist() for _ in "12"]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(8))
    assert (engine.gradient_accumulation_steps(), engine.train_batch_size()) == (2, 8)
    assert engine.local_rank == topology.world.rank
    weights = train(engine, steps=2)
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (2, 4, 16)
    assert scheduler.get_last_lr() == engine.get_lr() == [optimizer.param_groups[0]["lr"]] == [0.25]
    assert torch.equal(weights["first.weight"], Routed().first.weight)
    assert engine.get_grad_norms().keys() == {"last.weight", "last.bias"}


@on_ranks(2)
def test_ranks_with_different_models_or_settings_are_told(topology):
    rank = topology.data.rank
    with pytest.raises(UsageError, match=r"zero\.stage is 1 on rank 0, and 2 on rank 1"):
        start(Routed(), settings(1 + rank), topology)
    with pytest.raises(UsageError, match=r"parameter weight is .*\[3, 2\].* on rank 0, .*\[4, 2\]"):
        start(nn.Linear(2, 3 + rank), settings(3), topology)
    with pytest.raises(UsageError, match=r"parameter bias is absent on rank 0"):
        start(nn.Linear(2, 3, bias=bool(rank)), settings(3), topology)
    with pytest.raises(UsageError, match="2 pipeline stages"):
        start(Routed(), settings(1), megazero.Topology(pipeline=2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mpu": object()}, "does not take mpu; pass topology="),
        ({"confg": {}}, "no argument confg"),
        ({"config": None}, "0 configurations"),
        ({"config": settings(3, zero={"overlap_comm": [False]})}, "overlap_comm"),
        ({"config": settings(3, zero={"offload_param": {"device": "nvme"}})}, "NVMe"),
        ({"config": settings(3, gradient_cliping=1)}, "did you mean gradient_clipping"),
        ({"model": nn.Linear(2, 2, device="meta")}, "weight has no values yet"),
        ({"model": nn.Linear(2, 2).double()}, "weight is torch.float64"),
        ({"optimizer": torch.optim.SGD(nn.Linear(5, 7).parameters())}, r"shape \(7, 5\)"),
        ({"training_data": iter([])}, "training_data must be a dataset"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(UsageError, match=message):
        megazero.initialize(**{"model": Routed(), "config": settings(3), **arguments})


def test_calls_that_would_train_nothing_are_refused():
    engine = start(Routed(), settings(2, 1), None)
    with pytest.raises(UsageError, match=r"engine\.backward\(loss\)"):
        engine(inputs(0)).backward()
    with pytest.raises(UsageError, match=r"engine\.step\(\)"):
        engine.optimizer.step()
    with pytest.raises(UsageError, match=r"engine\.load_checkpoint"):
        engine.optimizer.load_state_dict({"state": {0: {"step": 1}}, "param_groups": []})
    with pytest.raises(AttributeError, match="call the engine, backward and step"):
        engine.train_batch()
    with pytest.raises(UsageError, match="belongs to an engine already"):
        start(engine.module, settings(2), None)
    engine.module.last = nn.Linear(12, 1)
    with pytest.raises(UsageError, match=r"last\.weight was made after"):
        train(engine)


def test_the_caller_may_set_the_accumulation_boundary():
    engine = start(Routed(), settings(2, 2), None)
    for boundary, steps in ((False, 0), (False, 0), (False, 0), (True, 1)):
        engine.set_gradient_accumulation_boundary(boundary)
        engine.backward(engine(inputs(0)))
        engine.step()
        assert engine.global_steps == steps
