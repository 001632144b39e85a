"""Mixtures of experts on the CUDA build."""

import pytest

from tests.cuda.checks import SANITIZED, assert_sound
from tests.cuda.test_pretrain import DOCUMENTS, LLAMA, TORCH, TRITON, pretrain

EXPERTS = (
    f"{LLAMA} --num-layers 2 --num-experts 8 --moe-ffn-hidden-size 64 --moe-z-loss-coeff 0.01 "
    "--moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.1 0.1"
)
DEEPSEEK = (
    "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-num-groups 2 "
    "--moe-router-group-topk 1 --moe-shared-expert-intermediate-size 64 --multi-latent-attention "
    "--qk-head-dim 16 --qk-pos-emb-head-dim 16 --v-head-dim 16 --q-lora-rank 32 --qk-layernorm"
)
# Ranks, and the reads of the experts' loads in a step: one for each layer and micro-batch.
RUNS = {
    "bf16, experts stay": (2, 0, f"{TORCH} --bf16 --zero-stage 3"),
    "fp16, the loop": (2, 4, f"{TORCH} --fp16 --ep 2 --recompute-granularity full"),
    "bf16, DeepSeek": (
        4,
        4,
        f"{TRITON} {DEEPSEEK} {DOCUMENTS} --bf16 --ep 2 --tp 2 --sequence-parallel --zero-stage 3 "
        "--expert-tensor-parallel-size 1 --recompute-granularity full",
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_host_reads_at_most_once_a_layer_and_nothing_races(flags, name):
    ranks, reads, more = RUNS[name]
    model = EXPERTS.replace("--num-key-value-heads 2", "") if DEEPSEEK in more else EXPERTS
    run = pretrain(f"{flags} {model} {more}", ranks=ranks, environment=SANITIZED)
    assert_sound(run, cards=ranks, syncs=1 + reads)
