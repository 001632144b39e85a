"""A small mixture learns the demo's text, and balancing evens its load."""

import statistics

import numpy as np
import pytest
import torch

from megazero.tools import demo
from tests.experts.support import BIAS
from tests.models.commands import lines_of, run

MIXTURE = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --swiglu "
    "--normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--hidden-dropout 0 --attention-dropout 0 --num-experts 8 --moe-ffn-hidden-size 64 "
    "--lr 6e-3 --lr-warmup-fraction 0.1 --adam-beta2 0.95 --micro-batch-size 16 "
    "--global-batch-size 16 --train-iters 300 --eval-iters 0"
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "run_command", lambda *words: run(folder, " ".join(map(str, words))))
        data = " ".join(map(str, demo.prepare_text(folder)))
    counts = torch.from_numpy(np.fromfile(f"{data.split()[-1]}.bin", np.uint16)).long().bincount()
    unigram = torch.special.entr(counts / counts.sum()).sum()  # The loss that knows no context.

    def train(flags):
        run(folder, f"pretrain {MIXTURE} {data} {flags} --metrics-file metrics")
        lines = lines_of(folder / "metrics")
        assert statistics.mean(line["loss"] for line in lines[-20:]) < unigram - 0.8
        return statistics.mean(line["metrics"]["load_imbalance"] for line in lines[-50:])

    return train


def test_without_balancing_the_load_collapses(trained):
    assert trained("") > 2


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-aux-loss-coeff 0.05",
        "--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.05",
        f"{BIAS} --moe-router-bias-update-rate 0.01",
    ],
    ids=["aux_loss", "global_aux_loss", "bias"],
)
def test_each_kind_of_balancing_evens_it(trained, flags):
    assert trained(flags) < 1.5
