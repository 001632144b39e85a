"""What a mixture costs: plans against dry runs and real ranks, and the count of its work."""

import pytest

from megazero.diagnostics.dry_run import dry_run
from megazero.models.cost import flops_per_token
from megazero.planning.memory import MemoryModel
from tests.planning.support import LLAMA, RECIPES, configured, measured_steps, planner_for
from tests.ranks import run_ranks

DEEPSEEK = f"--config {RECIPES}/deepseek-v3-671b.yaml --mock-data"
SHIPPED = f"{DEEPSEEK} --topology {RECIPES.parent}/topologies/ep8-pp16.yaml"
QWEN = f"--config {RECIPES}/qwen3-30b-a3b.yaml --mock-data --num-layers 8 --global-batch-size 64"
MIXTRAL = f"--config {RECIPES}/mixtral-8x7b.yaml --mock-data --num-layers 8 --global-batch-size 64"
TENSOR = "--tp 2 --sequence-parallel"
# The batches are the smallest that fill the pipeline.
LARGE = {
    "671B, first stage": (f"{SHIPPED} --global-batch-size 4096", 2048, 0),
    "671B, second stage": (f"{SHIPPED} --global-batch-size 4096", 2048, 128),
    "671B, DeepSeek's own grid": (
        f"{DEEPSEEK} --pp 16 --ep 64 --zero-stage 1 --global-batch-size 1280",
        2048,
        1024,
    ),
    "30B, experts stay": (f"{QWEN} --zero-stage 3 --num-layers 48", 32, 0),
    "30B, whole experts": (f"{QWEN} {TENSOR} --ep 8 --expert-tensor-parallel-size 1", 32, 0),
    "8x7B, split experts": (f"{MIXTRAL} {TENSOR} --ep 4 --zero-stage 2", 32, 0),
    "8x7B, zero-bubble": (f"{MIXTRAL} --ep 8 --pp 4 --pipeline-schedule zero-bubble", 32, 8),
}


@pytest.mark.parametrize("case", LARGE)
def test_a_dry_run_is_within_a_tenth_of_the_plan(case):
    flags, ranks, rank = LARGE[case]
    config = configured(flags, ranks)
    planner, run = planner_for(config), dry_run(config, rank)
    stage = rank * config.layout.pipeline // ranks
    planned = MemoryModel(planner.shares(config.layout)).of_rank(stage)
    state = planned.weights + planned.gradients + planned.optimizer
    assert state == pytest.approx(run.state_bytes, abs=2**23)  # The rotary table.
    assert planned.peak - state == pytest.approx(run.peak_bytes - run.state_bytes, rel=0.1)
    if config.layout.pipeline == 1:
        sent = planner.estimate(config.layout).bytes_sent
        assert sum(sent.values()) == pytest.approx(run.bytes_sent.total(), rel=0.02)


def test_planned_memory_is_within_a_tenth_of_real_ranks_tensors():
    # Every token takes all experts, which makes the load even.
    flags = f"{LLAMA} --num-experts 4 --moe-router-topk 4 --moe-ffn-hidden-size 128"
    layouts = [f"{flags} --ep 2 --zero-stage 1", f"{flags} --zero-stage 3", f"{flags} {TENSOR}"]
    for each, (_, peak, _) in zip(layouts, run_ranks(2, measured_steps, *layouts)[0], strict=True):
        config = configured(each, 2)
        shares = planner_for(config, cpu=True).shares(config.layout)
        assert MemoryModel(shares).of_rank(0).peak == pytest.approx(peak, rel=0.1), each


def test_a_mixture_takes_a_little_longer_than_a_dense_model_of_its_active_size():
    def seconds(flags):
        config = configured(f"{MIXTRAL} --zero-stage 1 {flags}", 8)
        return planner_for(config).estimate(config.layout).timing.seconds

    assert 1 < seconds("--ep 8") / seconds("--num-experts 1 --ffn-hidden-size 28672") < 1.25


@pytest.mark.parametrize(
    ("recipe", "active"), [("deepseek-v3-671b", 37.5e9), ("mixtral-8x7b", 12.9e9)]
)
def test_utilisation_counts_the_active_parameters_that_the_makers_state(recipe, active):
    model = configured(f"--config {RECIPES}/{recipe}.yaml --mock-data", 8).model
    embedding = model.vocab_size * model.hidden_size  # Looking it up is no matmul.
    assert flops_per_token(model, 1) / 6 + embedding == pytest.approx(active, rel=0.01)
