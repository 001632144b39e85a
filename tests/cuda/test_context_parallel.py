"""Context parallelism on the CUDA build."""

import pytest

from tests.cuda.checks import SANITIZED, assert_sound
from tests.cuda.test_pretrain import DOCUMENTS, LLAMA, TORCH, TRITON, pretrain

WINDOWS = "--window-size 15,0 --window-attn-skip-freq 2"
RUNS = {
    "flash": f"{TORCH} {LLAMA} --bf16 --zero-stage 3 --attention-dropout 0",
    "fp32, a2a": f"{TORCH} --cp-comm-type a2a --zero-stage 1 {DOCUMENTS}",
    "Triton": f"{TRITON} {LLAMA} {DOCUMENTS} {WINDOWS} --bf16 --tp 2 --sequence-parallel",
}


@pytest.mark.parametrize("name", RUNS)
def test_it_adds_no_sync_and_no_race(flags, name):
    run = pretrain(f"{flags} {RUNS[name]} --cp 2", ranks=4, environment=SANITIZED)
    assert_sound(run, cards=4)
