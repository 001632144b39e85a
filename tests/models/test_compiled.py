"""Every autograd function of a block, traced by torch.compile, gives eager mode's gradients.

Releases of PyTorch differ in how they trace one that returns an input or a view of it, and a
mistake there is a silent zero. So `make cuda-check` runs this on the oldest too.
"""

import functools

import pytest
import torch

from megazero.kernels import norm
from tests.ranks import run_ranks
from tests.training.harness import GPT, LLAMA, NO_DROPOUT, train

SMALL = "--num-layers 1 --num-attention-heads 6 --micro-batch-size 2 --global-batch-size 2"
MODELS = {
    "gpt": f"{GPT} {NO_DROPOUT}",
    "gpt with dropout": f"{GPT} --attention-dropout 0",
    "llama": f"{LLAMA} {NO_DROPOUT} --add-qkv-bias",
    "qk norm": f"{LLAMA} {NO_DROPOUT} --qk-layernorm --apply-layernorm-1p",
}


def eager_and_traced(flags):
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # It traces the same.
    # The CPU would widen a norm's input, and so never take the GPU's way to fp32 gradients.
    norm.norm = norm.add_norm.__kwdefaults__["norm"] = functools.partial(
        norm.library_norm, norm._fused
    )
    return [train(f"{flags} {mode}", steps=1)[0] for mode in ("", "--compile")]


@pytest.mark.parametrize(
    ("model", "settings", "tolerance"),
    [
        ("gpt", "--kernel-backend torch", 1e-5),
        ("gpt", "--kernel-backend triton", 1e-5),
        ("llama", "--kernel-backend triton", 1e-5),
        ("qk norm", "--kernel-backend torch", 1e-5),
        # A few roundings of bf16, as the two modes add the residual in different places.
        ("gpt with dropout", "--kernel-backend torch --bf16", 2**-5),
        ("llama", "--kernel-backend torch --bf16", 2**-5),
    ],
)
def test_traced_gradients_equal_eager_ones(model, settings, tolerance):
    eager, traced = run_ranks(1, eager_and_traced, f"{MODELS[model]} {SMALL} {settings}")[0]
    for name, grad in eager.gradients.items():
        allowed = tolerance * grad.norm() + tolerance / 100 * eager.norm
        assert (traced.gradients[name] - grad).norm() <= allowed, name
