"""FP8 and Muon on the CUDA build, whose own checks see every operand's layout."""

from collections import Counter

import pytest
import torch

from benchmarks import block_costs
from megazero.kernels import fp8
from megazero.kernels.selection.backends import triton_kernels
from tests.cuda.checks import SANITIZED, assert_sound
from tests.cuda.runs import run_function, run_python
from tests.cuda.test_pretrain import LLAMA, TORCH, TRITON, pretrain

ATTENTION_KERNELS = ("attend", "query_gradient", "key_value_gradients")
FP8 = "--fp8-format hybrid --fp8-recipe blockwise --bf16"
WIDE = "--num-layers 2 --kv-channels 128 --ffn-hidden-size 256"
# What SwiGLU moves in bf16 too: three times its width in forward, and five times in backward.
ACTIVATION_BYTES = block_costs.MICRO_BATCHES * 8192 * 14336 * 8 * 2
RUNS = {
    "FP8, biases": (None, f"{TORCH} {FP8} --num-layers 2"),
    "FP8, cut collectives": (
        4,
        f"{TRITON} {LLAMA} {FP8} {WIDE} --tp 2 --sequence-parallel --zero-stage 3 --seq-length 128",
    ),
    "Muon": (
        4,
        f"{TORCH} {LLAMA} --optimizer muon --bf16 --tp 2 --zero-stage 1 --offload-optimizer",
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_it_adds_no_sync_and_no_race(flags, name):
    ranks, more = RUNS[name]
    run = pretrain(f"{flags} {more}", ranks=ranks, environment=SANITIZED)
    assert_sound(run, cards=ranks or 1)


def test_a_card_that_lacks_the_recipe_is_refused_by_name(flags):
    run = pretrain(f"{flags} {FP8} --fp8-recipe mxfp8", check=False)
    assert run.statuses == [2]
    assert "H100" in run.stderr and "use --fp8-recipe blockwise" in run.stderr


def multiply_in_mx():
    x = torch.empty(160, 96, dtype=torch.bfloat16, device="cuda")
    left, right = fp8.quantize(triton_kernels().fp8_cast, x, "1x32", True, True)
    fp8.scaled_matmul(left, left, x.new_empty(160, 160))
    fp8.scaled_matmul(right, right, x.new_empty(96, 96, dtype=torch.float32))


def test_pytorch_takes_the_scales_of_mxfp8():
    assert len(run_function(multiply_in_mx).trace(0, "matmul")) == 2


def block_events(layout=""):
    flags = f"{block_costs.recipe('llama3-8b')} {FP8} {layout}"
    fewer, more = (block_costs.trace_step(flags, layers).events for layers in (1, 2))
    return [
        (
            Counter(x.name for x in events if x.kind == "matmul"),
            sum(x.size for x in events if x.name in ("_cast", "_swiglu_cast")),
        )
        for events in (fewer, more)
    ]


def test_all_12_matmuls_of_a_block_are_fp8_and_casts_move_under_5_bytes_an_element():
    (((fewer, fewer_bytes), (more, more_bytes)),) = run_function(block_events).values
    count = block_costs.MICRO_BATCHES
    assert more - fewer == {"_scaled_mm_v2": 12 * count} | dict.fromkeys(ATTENTION_KERNELS, count)
    linears = [(6144, 4096), (4096, 4096), (2 * 14336, 4096), (4096, 14336)]
    elements = sum(count * 8192 * (rows + columns) + rows * columns for rows, columns in linears)
    assert 1.9 < (more_bytes - fewer_bytes - ACTIVATION_BYTES) / elements < 2.1


@pytest.mark.parametrize("ranks", [2, 8])
def test_with_sequence_parallelism_a_rank_casts_only_its_own_tokens_of_what_is_gathered(ranks):
    layout = f"--tp {ranks} --sequence-parallel"
    (((_, fewer_bytes), (_, more_bytes)),) = run_function(block_events, layout).values
    tokens = block_costs.MICRO_BATCHES * 8192
    split = [width // ranks for width in (6144, 4096, 2 * 14336, 14336)]
    gathered = 4 * tokens * 4096
    elements = gathered + (tokens + 4096) * sum(split)
    joining = 2 * gathered  # The copy that puts the ranks' transposed forms side by side.
    casts = more_bytes - fewer_bytes - ACTIVATION_BYTES / ranks
    assert 2 < (casts + joining) / elements < 2.7


def test_gpu_check_times_it_beside_bf16():
    small = f"{TORCH} --num-layers 1 --hidden-size 128 --ffn-hidden-size 128"
    small += " --kv-channels 16 --seq-length 128"
    assert "x bf16's speed" in run_python("-m", "benchmarks.fp8_bench", *small.split()).stdout
