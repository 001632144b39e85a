"""Whole steps on whatever device there is. `make gpu-check` runs these on the user's GPUs."""

import os

import pytest
import torch

from megazero.diagnostics.verify import observed_step
from megazero.kernels.matmul import accumulate_wgrad
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import ParamSpec
from megazero.training.data_loaders import DataLoaders, open_everywhere
from tests.ranks import run_ranks
from tests.training.harness import (
    GPT,
    LLAMA,
    assert_agree,
    assert_identical,
    gradient_error,
    layout,
    make_trainer,
    train_each,
)

GPUS = torch.cuda.device_count()
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))
SMALL = "--num-layers 2 --num-attention-heads 2 --kv-channels 16 --micro-batch-size 3"
REPEATABLE = f"{GPT} {SMALL} --deterministic-mode --kernel-backend torch"


def on_device(ranks, function, *args):
    """On too few GPUs, the ranks share them over gloo."""
    backend = " --distributed-backend gloo" * (ranks > GPUS)
    runs = (flags + backend for flags in args)
    return run_ranks(ranks, function, *runs, environment={"CUDA_VISIBLE_DEVICES": VISIBLE})[0]


def train_on_documents(*runs):
    results = []
    for flags in runs:
        trainer = make_trainer(flags)
        # Mock documents count upwards, so with so few tokens a sample holds several end tokens.
        sources = open_everywhere(trainer.config, trainer.topology, eod=6)
        loaders = DataLoaders(trainer.config, trainer.topology, 6, sources, trainer.progress)
        with loaders.training(trainer.progress) as steps:
            batches = [next(steps), next(steps)]
        assert batches[0][0].document_starts.any()
        results.append([observed_step(trainer, step) for step in batches])
    return results


@pytest.mark.parametrize("model", [GPT, f"{LLAMA} --num-query-groups 1"], ids=["gpt", "llama"])
def test_triton_trains_as_torch_does_under_tensor_parallelism(model):
    flags = f"{model} {SMALL} {layout(tp=2, sp=True)} --num-layers 1 --global-batch-size 3"
    flags += " --vocab-size 7 --reset-attention-mask --reset-position-ids --eod-mask-loss"
    runs = (f"{flags} --kernel-backend {backend}" for backend in ("triton", "torch"))
    assert_agree(*on_device(2, train_on_documents, *runs), tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_products_accumulate_into_fp32_memory_that_held_anything(dtype):
    device = "cuda" if GPUS else "cpu"
    left, right = torch.randn(2, 48, 64, device=device).to(dtype)
    sharded = ShardedParam(
        ParamSpec("weight", (64, 64)), torch.nn.Parameter(right.new_zeros(64, 64))
    )
    sharded.main_grad = torch.full((64, 64), torch.nan, device=device)
    for _ in range(3):
        accumulate_wgrad(sharded, left.T, right)
    exact = 3 * left.double().T @ right.double()
    assert (sharded.main_grad - exact).norm() < 1e-6 * exact.norm()


def test_each_precision_follows_fp32_with_sgd_and_recomputation():
    flags = f"{GPT} {SMALL} --optimizer sgd --recompute-granularity full --zero-stage 2"
    precisions = {"--bf16": 2**-8, "--fp16 --initial-loss-scale 256": 2**-11}
    if GPUS:  # The CPU's compiler has a test of its own.
        precisions["--bf16 --compile"] = 2**-8
    exact, *rounded = on_device(1, train_each, flags, *(f"{flags} {p}" for p in precisions))
    for steps, rounding in zip(rounded, precisions.values(), strict=True):
        assert gradient_error(steps, exact) < 8 * rounding * exact[-1].norm


def test_offload_changes_no_bit():
    offloads = ["", "--offload-optimizer", "--offload-param", "--offload-optimizer --offload-param"]
    runs = (f"{REPEATABLE} --bf16 --zero-stage 3 {offload}" for offload in offloads)
    persistent, *offloaded = on_device(2, train_each, *runs)
    for steps in offloaded:
        assert_identical(steps, persistent)


def test_overlap_changes_no_bit():
    stages = [f"{REPEATABLE} --zero-stage {stage}" for stage in range(4)]
    results = on_device(2, train_each, *stages, *(f"{flags} --no-overlap" for flags in stages))
    for overlapped, plain in zip(results[:4], results[4:], strict=True):
        assert_identical(overlapped, plain)


@pytest.mark.skipif(GPUS == 1, reason="gloo cannot send between GPUs, and NCCL needs two")
def test_a_pipeline_equals_data_parallelism():
    flags = f"{REPEATABLE} --num-layers 4"
    schedules = ("1f1b", "interleaved", "zero-bubble")
    runs = (f"{flags} {layout(pp=2)} --pipeline-schedule {name}" for name in schedules)
    replicated, *pipelined = on_device(2, train_each, flags, *runs)
    for steps in pipelined:
        assert_agree(steps, replicated)
