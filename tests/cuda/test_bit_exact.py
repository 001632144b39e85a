"""--bit-exact on the CUDA build, where backward has a thread of its own. No value is judged."""

import pytest

from tests.cuda.checks import SANITIZED, assert_sound
from tests.cuda.runs import run_python
from tests.cuda.test_pretrain import DOCUMENTS, LLAMA, TORCH, TRITON, pretrain

RUNS = {
    "one rank, two slices": (None, f"{TORCH} {LLAMA} --bit-exact-slices 2 --num-layers 2"),
    "a slice a rank": (4, f"{TRITON} {DOCUMENTS} --bf16 --tp 2 --zero-stage 1 --num-layers 2"),
    "two slices a rank": (
        4,
        f"{TORCH} --fp16 --tp 2 --bit-exact-slices 4 --pp 2 --pipeline-schedule zero-bubble "
        "--zero-stage 3 --offload-optimizer --offload-param --num-layers 2",
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_it_adds_no_sync_and_no_race(flags, name):
    ranks, more = RUNS[name]
    run = pretrain(f"{flags} --bit-exact {more}", ranks=ranks, environment=SANITIZED)
    assert_sound(run, cards=ranks or 1)


@pytest.mark.parametrize("gpus", [1, 2])
def test_gpu_check_trains_on_all_cards_and_replays_on_one(gpus):
    small = f"{TORCH} --hidden-size 128 --num-attention-heads 4 --seq-length 64"
    command = "-m", "benchmarks.bit_exact_check", *small.split()
    run = run_python(*command, environment={"STAND_IN_GPUS": gpus})
    assert "Iterations 3 to 4 gave the same bits" in run.stdout
    assert run.cards == list(range(gpus))
