"""Whole jobs over NCCL on all the GPUs that there are. `make gpu-check` runs these."""

import os
from datetime import timedelta

import pytest
import torch

import megazero
from benchmarks.gpu_plan import layouts
from megazero.distributed.watchdog.monitor import STALLED_STATUS
from tests.checkpoint.runs import GPT2, keeping, metrics, train_here
from tests.distributed.watchdog.jobs import run_job
from tests.engine import support
from tests.ranks import run_ranks
from tests.training.test_on_device import GPUS, VISIBLE

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
ON_GPUS = {"CUDA_VISIBLE_DEVICES": VISIBLE}
SPIN_CYCLES = 4 * 10**11  # Minutes. The kernel ends with its process.


def train_engines(folder):
    """At each stage in turn, from the checkpoint of the one before."""
    offloads = {1: support.OFFLOAD_OPTIMIZER, 3: support.OFFLOAD_OPTIMIZER | support.OFFLOAD_PARAM}
    for stage in support.STAGES:
        config = support.settings(stage, zero=offloads.get(stage))
        engine = support.start(support.Routed(seed=stage), config, None)
        engine.load_checkpoint(folder)
        weights = support.train(engine, support.own_route, steps=2)
        engine.save_checkpoint(folder)
    return engine.device.type, engine.global_steps, weights


def test_the_engine_trains_and_resumes_as_on_the_cpu(tmp_path):
    *facts, weights = run_ranks(GPUS, train_engines, tmp_path / "gpu", environment=ON_GPUS)[0]
    *_, expected = run_ranks(GPUS, train_engines, tmp_path / "cpu")[0]
    assert facts == ["cuda", 2 * len(support.STAGES)]
    support.assert_close(weights, expected, tolerance=1e-4)


def test_a_run_resumed_in_another_layout_follows_one_gpu(tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    # With this epsilon, Adam does not blow rounding up into a step.
    flags = f"{GPT2} --kernel-backend torch --adam-eps 1e-3 --global-batch-size {2 * GPUS}"
    sharded = "--zero-stage 3 --offload-optimizer"
    first = f"{layouts(GPUS)[0].flags()} {sharded} --async-save --save-interval 1 --exit-interval 4"
    for ranks, run in (
        (1, keeping(whole)),
        (GPUS, f"{keeping(resumed)} {first}"),
        (GPUS, f"{keeping(resumed)} --dp {GPUS} --zero-stage 1"),
    ):
        output = run_ranks(ranks, train_here, f"{flags} {run}", environment=ON_GPUS)[-1]
        assert "exit " not in output
    assert [line["iteration"] for line in metrics(resumed)] == [1, 2, 3, 4, 5, 6]
    for got, want in zip(metrics(resumed), metrics(whole), strict=True):
        for key in ("loss", "grad_norm"):
            assert got[key] == pytest.approx(want[key], rel=1e-4)


def hang_the_last_gpu(rank):
    os.environ.update(ON_GPUS, LOCAL_RANK=str(rank))
    engine = support.start(support.Routed(), support.settings(3), None)
    support.train(engine, steps=2)
    megazero.init_distributed(timeout=timedelta(seconds=5))
    if rank == GPUS - 1:
        torch.cuda._sleep(SPIN_CYCLES)
    support.train(engine, lambda model, *_: model(torch.empty(4, support.WIDTH, device="cuda")))


def test_a_gpu_that_hangs_is_named():
    outcome = run_job(GPUS, hang_the_last_gpu)
    assert outcome.statuses == [STALLED_STATUS] * GPUS, outcome.output
    assert f"stalled: rank {GPUS - 1}" in outcome.headline
