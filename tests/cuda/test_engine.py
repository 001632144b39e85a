"""A wrapped model, on the CUDA build."""

import threading
from datetime import timedelta

import pytest
import torch

import megazero
from megazero.distributed.rendezvous import leave
from megazero.distributed.watchdog.monitor import STALLED_STATUS
from tests.cuda.checks import SANITIZED, assert_quiet, assert_sound
from tests.cuda.runs import run_function
from tests.engine.support import OFFLOAD_OPTIMIZER, OFFLOAD_PARAM, WIDTH, Routed, settings

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True}}
CONFIGS = {
    "fp32, ZeRO-0": settings(0),
    "bf16, ZeRO-1": settings(1, zero=OFFLOAD_OPTIMIZER, **BF16),
    "fp16, ZeRO-2": settings(2, **FP16),
    "bf16, ZeRO-3": settings(3, zero=OFFLOAD_OPTIMIZER | OFFLOAD_PARAM, **BF16),
}


def start(config, unused=False):
    with megazero.zero.Init(config_dict_or_path=config, enabled=config is CONFIGS["bf16, ZeRO-3"]):
        model = Routed()
        if unused:  # Then its unit is updated only in part.
            model.first.unused = torch.nn.Parameter(torch.empty(2))
    return megazero.initialize(model=model, config=config)[0]


def train(engine, steps, after_backward=lambda engine: None):
    """Ranks take different paths, and in every other step a branch gets no gradient."""
    for _ in range(steps * engine.gradient_accumulation_steps()):
        batch = torch.empty(4, WIDTH, device=engine.device)
        routes = [0, 1], [1] if engine.global_steps % 2 else [2, 1]
        engine.backward(engine(batch, routes[engine.global_rank]))
        after_backward(engine)
        engine.step()


def train_with(name, *hook):
    train(start(CONFIGS[name], unused=True), 3, *hook)
    leave()


@pytest.mark.parametrize("name", CONFIGS)
def test_the_engine_trains_with_one_sync_a_step_and_no_race(name):
    assert_sound(run_function(train_with, name, ranks=2, environment=SANITIZED), cards=2)


def save_and_load(folder):
    engine = start(CONFIGS["bf16, ZeRO-3"])
    train(engine, 2)
    engine.save_checkpoint(folder)
    engine = start(CONFIGS["bf16, ZeRO-1"])
    engine.load_checkpoint(folder)
    train(engine, 1)
    return engine.global_steps, {tensor.device.type for tensor in engine.full_state_dict().values()}


def test_the_engine_resumes_at_another_stage(tmp_path):
    run = run_function(save_and_load, tmp_path, ranks=2, environment=SANITIZED)
    assert run.values == [(3, {"cpu"})] * 2
    assert_quiet(run)


def use_deepspeeds_calls(folder):
    megazero.replace_deepspeed()
    import deepspeed

    deepspeed.init_distributed()
    device = deepspeed.get_accelerator().current_device_name()
    deepspeed.comm.all_reduce(torch.empty(2, device=device))
    engine = start(CONFIGS["bf16, ZeRO-3"])
    weight, utils = engine.module.first.weight, deepspeed.utils
    train(engine, 1, lambda _: utils.safe_set_full_grad(weight, torch.empty(WIDTH, WIDTH)))
    seen = (
        utils.safe_get_full_fp32_param(weight),
        utils.safe_get_local_optimizer_state(weight, "exp_avg"),
    )
    engine.save_16bit_model(folder)
    engine.destroy()
    engine = deepspeed.initialize(model=engine.module, config=CONFIGS["bf16, ZeRO-1"])[0]
    train(engine, 1)
    return {device, *(str(tensor.device) for tensor in seen)}


def test_deepspeeds_calls_work_on_each_ranks_own_card(tmp_path):
    run = run_function(use_deepspeeds_calls, tmp_path, ranks=2, environment=SANITIZED)
    assert run.values == [{"cuda:0"}, {"cuda:1"}]
    assert (tmp_path / "pytorch_model.bin").is_file()


def stop_on_rank_1():
    engine = start(CONFIGS["fp32, ZeRO-0"])
    train(engine, 2)
    megazero.init_distributed(timeout=timedelta(seconds=3))
    if engine.global_rank == 1:
        threading.Event().wait()
    train(engine, 1)


def test_a_rank_whose_host_stops_is_named():
    run = run_function(stop_on_rank_1, ranks=2, check=False)
    assert run.statuses == [STALLED_STATUS] * 2
    assert "stalled: rank 1 " in run.stderr
