"""Planned memory against the tensors of real ranks, and against dry runs of large jobs."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from megazero.diagnostics.dry_run import dry_run
from megazero.diagnostics.meta_gpu import TensorMemory
from megazero.planning.memory import MemoryModel, fullest_rank
from tests.planning.support import GPT, LLAMA, RECIPES, configured, measured_steps, planner_for
from tests.ranks import run_ranks

DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
FULL = "--recompute-granularity full"
LAYOUTS = {
    2: [
        f"{GPT} --zero-stage 0 --micro-batch-size 2",
        f"{LLAMA} --zero-stage 1 --bf16",
        f"{GPT} --zero-stage 2 {DROPOUT}",
        f"{LLAMA} --zero-stage 3",
        f"{GPT} --zero-stage 3 {FULL} --no-overlap",
        f"{GPT} --tp 2 --micro-batch-size 4 {DROPOUT} --recompute-granularity selective",
        f"{LLAMA} --tp 2 --sequence-parallel --micro-batch-size 4",
        f"{GPT} --pp 2 --pipeline-schedule gpipe",
        f"{LLAMA} --pp 2 --pipeline-schedule zero-bubble",
        f"{GPT} --pp 2 --pipeline-schedule interleaved",
        f"{LLAMA} --cp 2 --zero-stage 1 --micro-batch-size 4",
        f"{GPT} --cp 2 --cp-comm-type a2a --micro-batch-size 4",
    ],
    4: [
        f"{GPT} --tp 2 --pp 2 --sequence-parallel {FULL} --recompute-method block",
        f"{LLAMA} --pp 2 --zero-stage 1 {FULL} --recompute-num-layers 2",
        f"{GPT} --zero-stage 3 --zero-shard-size 2",
        f"{LLAMA} --pp 2 --zero-stage 2 --pipeline-schedule interleaved",
    ],
}


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_planned_memory_is_within_a_tenth_of_real_ranks_tensors(ranks):
    for results in run_ranks(ranks, measured_steps, *LAYOUTS[ranks]):
        for flags, (stage, peak, _) in zip(LAYOUTS[ranks], results, strict=True):
            config = configured(flags, ranks)
            shares = planner_for(config, cpu=True).shares(config.layout)
            assert MemoryModel(shares).of_rank(stage).peak == pytest.approx(peak, rel=0.1), flags


GPT3 = f"--config {RECIPES}/gpt3-175b.yaml --mock-data --tp 8 --pp 16 --zero-stage 1"
LLAMA3 = f"--config {RECIPES}/llama3-70b.yaml --mock-data --tp 8 --sequence-parallel"
LLAMA3_8B = f"--config {RECIPES}/llama3-8b.yaml --mock-data --global-batch-size 128"
LONG = f"--config {RECIPES}/llama3-8b-128k.yaml --mock-data"
MILLION = f"{LONG} --seq-length 1048576 --max-position-embeddings 1048576 --global-batch-size 1"
# The batches are the smallest that fill the pipeline.
LARGE = {
    "175B, first stage": (f"{GPT3} --global-batch-size 144", 1024, 0),
    "175B, last stage": (f"{GPT3} --global-batch-size 16", 1024, 1023),
    "70B, interleaved": (
        f"{LLAMA3} --pp 4 --zero-stage 1 --pipeline-schedule interleaved --global-batch-size 128",
        512,
        0,
    ),
    "70B, zero-bubble": (
        f"{LLAMA3} --pp 4 --zero-stage 1 --pipeline-schedule zero-bubble --global-batch-size 80",
        512,
        511,
    ),
    "8B, FP8": (f"{LLAMA3_8B} --zero-stage 1 --fp8-format e4m3 --first-last-layers-bf16", 64, 0),
    "70B, FP8": (f"{LLAMA3} --zero-stage 3 --fp8-format e4m3 --global-batch-size 64", 512, 0),
    "8B, Muon": (f"{LLAMA3_8B} --zero-stage 1 --optimizer muon --seq-length 128", 64, 0),
    "8B, ZeRO-3": (f"{LLAMA3_8B} --zero-stage 3 {FULL}", 64, 5),
    "8B, offloaded": (f"{LLAMA3_8B} --zero-stage 3 --offload-optimizer --offload-param", 64, 5),
    "8B, PyTorch's on documents": (
        f"{LLAMA3_8B} --zero-stage 2 --kernel-backend torch --reset-attention-mask --num-layers 4",
        64,
        0,
    ),
    "8B, PyTorch's kernels": (f"{LLAMA3_8B} --zero-stage 2 --kernel-backend torch", 64, 0),
}


@pytest.mark.parametrize("case", LARGE)
def test_planned_memory_is_within_a_tenth_of_a_large_jobs_dry_run(case):
    flags, ranks, rank = LARGE[case]
    config = configured(flags, ranks)
    shares = planner_for(config).shares(config.layout)
    planned = MemoryModel(shares).of_rank(rank * config.layout.pipeline // ranks)
    run = dry_run(config, rank)
    state = planned.weights + planned.gradients + planned.optimizer
    assert state == pytest.approx(run.state_bytes, abs=2**23)  # The rotary table.
    assert planned.offloaded == run.offloaded_bytes
    assert planned.peak - state == pytest.approx(run.peak_bytes - run.state_bytes, rel=0.1)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (f"{LONG} --global-batch-size 1 --topology {RECIPES}/../topologies/tp2-cp4.yaml", 8),
        (f"{LONG} --global-batch-size 1 --cp 8 --cp-comm-type a2a --zero-stage 3 {FULL}", 8),
        (f"{MILLION} --cp 64 --zero-stage 3 {FULL}", 64),
    ],
    ids=["128k", "128k, a2a", "1M"],
)
def test_long_sequences_fit_h100s_and_their_dry_runs_agree_with_the_plan(flags, ranks):
    config = configured(flags, ranks)
    planner, run = planner_for(config), dry_run(config, 1)
    estimate = planner.estimate(config.layout)
    assert run.peak_bytes < planner.cluster.usable_bytes
    assert estimate.memory.peak == pytest.approx(run.peak_bytes, rel=0.1)
    assert estimate.bytes_sent["context"] == run.bytes_sent["context"]


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble"])
def test_no_rank_holds_more_than_the_one_reported(schedule):
    flags = f"{GPT} --num-layers 29 --tp 4 --sequence-parallel --pp 9 --global-batch-size 40"
    config = configured(f"{flags} --pipeline-schedule {schedule}", 36)
    shares = planner_for(config).shares(config.layout)
    assert fullest_rank(shares).peak == max(MemoryModel(shares).of_rank(r).peak for r in range(9))


def test_the_count_of_tensor_bytes_agrees_with_the_allocator():
    def work():
        weights = [torch.ones(256, 256, requires_grad=True) for _ in range(4)]
        x = torch.ones(512, 256)
        for weight in weights:
            x = (x @ weight.T).tanh()
        x.sum().backward()

    with TensorMemory("cpu") as memory:
        work()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    assert memory.peak == pytest.approx(changes.cumsum(0).max().item(), rel=0.01)
    assert memory.current == 0


@pytest.mark.parametrize(
    "more", ["", FULL, "--pp 2 --pipeline-schedule zero-bubble", "--no-fp8-wgrad"]
)
def test_gathers_in_fp8_are_planned_as_a_dry_run_sends_and_keeps_them(more):
    flags = f"{LLAMA3_8B} --num-layers 8 --tp 4 --sequence-parallel --global-batch-size 4 {more}"
    plain, config = (configured(f"{flags} {x}", 8) for x in ("", "--fp8-format e4m3"))
    planner, run = planner_for(config), dry_run(config, 0)
    sent = planner.estimate(config.layout).bytes_sent["tensor"]
    if config.precision.fp8.wgrad:
        assert sent < 0.9 * dry_run(plain, 0).bytes_sent["tensor"]
    if config.layout.pipeline == 1:  # Otherwise the plan shows the rank that sends most.
        assert sent == pytest.approx(run.bytes_sent["tensor"], rel=0.02)
    memory = MemoryModel(planner.shares(config.layout)).of_rank(0)
    assert memory.peak == pytest.approx(run.peak_bytes, rel=0.1)
