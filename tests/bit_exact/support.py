"""Runs with --bit-exact, at sizes that leave a tail in every vector."""

import contextlib
import io
import os

from tests.checkpoint.runs import train_here
from tests.metrics.runs import COUNTING
from tests.ranks import run_ranks
from tests.training.harness import assert_identical

EXACT = "--bit-exact --bit-exact-slices 4"
DOCUMENTS = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
GPT = (
    "--num-layers 4 --hidden-size 40 --num-attention-heads 4 --ffn-hidden-size 52 --seq-length 20 "
    f"{COUNTING} --micro-batch-size 1 --global-batch-size 4 --train-iters 50 --lr 1e-2 "
    "--lr-warmup-iters 3 --lr-decay-style cosine --eval-iters 1 --eval-interval 10 "
    "--distributed-timeout-minutes 2"
)
# Two slices share each key/value head.
LLAMA = (
    f"{GPT} --swiglu --num-key-value-heads 2 --normalization RMSNorm --disable-bias-linear "
    "--position-embedding-type rope --untie-embeddings-and-output-weights --hidden-dropout 0 "
    f"--attention-dropout 0 {DOCUMENTS}"
)


def _train_in(folder, flags):
    os.chdir(folder)
    with contextlib.redirect_stderr(io.StringIO()):
        return train_here(flags)


def pretrain(folder, flags, ranks=1):
    """The last rank's output, with the error that it ends with."""
    return run_ranks(ranks, _train_in, folder, f"{flags} --nproc {ranks}", timeout=280)[-1]


def assert_same_bits(steps, reference):
    assert_identical(steps, reference)
    for got, want in zip(steps, reference, strict=True):
        assert got.fingerprint == want.fingerprint is not None
        assert got.metrics == want.metrics
