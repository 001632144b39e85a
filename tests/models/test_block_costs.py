"""What a block asks of the card and of the host, counted along the GPU's code path."""

import pytest

from benchmarks.block_costs import MICRO_BATCHES, block_costs, host_calls, recipe, trace_step
from megazero.tensor_parallel.loss import chunk_tokens

LLAMA, GPT = recipe("llama3-8b"), recipe("gpt3-1.3b")
SEQUENCE_PARALLEL = "--tp 8 --sequence-parallel"
# The embedding has no matmul, so its two are exposed in each micro-batch. So is the step's one
# sum of the norms' gradients.
OUTSIDE_THE_BLOCKS = 2 * MICRO_BATCHES + 1


@pytest.mark.parametrize(
    ("model", "attention", "megabytes"),
    [
        (LLAMA, "triton", 3350),
        (LLAMA, "cudnn", 3350),
        (GPT, "triton", 1350),
        # A library gives dQ, dK and dV apart, and joining them writes 101 MB more.
        (GPT, "cudnn", 1350 + 101),
    ],
    ids=["llama-triton", "llama-cudnn", "gpt-triton", "gpt-cudnn"],
)
def test_a_block_takes_few_launches_bytes_and_calls(model, attention, megabytes):
    costs = block_costs(model, attention)
    assert 14 < costs.launches <= 26  # 12 matmuls and attention cannot be saved.
    assert megabytes / 2 < costs.megabytes <= megabytes
    assert 100 < host_calls(model, attention) <= 1200


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved", "zero-bubble"])
@pytest.mark.parametrize("model", [LLAMA, GPT], ids=["llama", "gpt"])
def test_every_tensor_parallel_collective_of_a_block_runs_beside_a_matmul(model, schedule):
    flags = f"{model} {SEQUENCE_PARALLEL} --pp 2 --pipeline-schedule {schedule}"
    costs = trace_step(flags, layers=4).costs()
    assert costs.collectives > 40
    assert costs.exposed == OUTSIDE_THE_BLOCKS


def test_so_do_those_of_a_recomputed_block():
    assert block_costs(f"{LLAMA} {SEQUENCE_PARALLEL} --recompute-granularity full").exposed == 0


def test_the_output_layer_waits_only_for_its_statistics():
    exposed = trace_step(f"{LLAMA} {SEQUENCE_PARALLEL}", layers=1).costs().exposed
    assert exposed == OUTSIDE_THE_BLOCKS + MICRO_BATCHES * 8192 // chunk_tokens("cuda")


def test_the_count_sees_collectives_that_are_awaited_at_once():
    costs = block_costs(f"{LLAMA} {SEQUENCE_PARALLEL} --no-overlap")
    assert costs.exposed == costs.collectives > 0
