"""A checkpoint with experts, latent attention and Muon keeps opening. Never regenerate `stored`.

It holds RUN at iteration 2, and the metrics of the unbroken run.
"""

import shutil
from pathlib import Path

import pytest

from tests.models.commands import lines_of, run

STORED = Path(__file__).with_name("stored")
RUN = (
    "pretrain --num-layers 2 --hidden-size 8 --num-attention-heads 2 --ffn-hidden-size 8 --swiglu "
    "--normalization RMSNorm --disable-bias-linear --multi-latent-attention --kv-lora-rank 4 "
    "--qk-head-dim 4 --qk-pos-emb-head-dim 2 --v-head-dim 4 --qk-layernorm --num-experts 4 "
    "--moe-layer-freq [0,1] --moe-ffn-hidden-size 4 --moe-shared-expert-intermediate-size 4 "
    "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --norm-epsilon 1e-6 "
    "--moe-router-bias-update-rate 0.05 --moe-router-load-balancing-type global_aux_loss "
    "--moe-aux-loss-coeff 0.1 --optimizer muon --muon-fp32 --vocab-size 16 --mock-data "
    "--seq-length 8 --micro-batch-size 2 --global-batch-size 4 --lr 0.01 --train-iters 4 "
    "--init-method-std 0.2 --eval-iters 0"
)


def test_it_resumes_in_another_layout_and_exports(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    run(tmp_path, f"{RUN} --load run --ep 2 --metrics-file rest.jsonl", ranks=2)
    rest, whole = (lines_of(tmp_path / f"{name}.jsonl") for name in ("rest", "whole"))
    for got, want in zip(rest, whole[2:], strict=True):
        assert got["loss"] == pytest.approx(want["loss"], rel=1e-5)
        assert got["metrics"] == pytest.approx(want["metrics"], rel=1e-5)
    assert "DeepseekV3ForCausalLM" in run(tmp_path, "export --load run --to exported")
