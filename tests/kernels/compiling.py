"""What is compiled for each chip."""

import torch

from megazero.kernels.interface import GEGLU_FORMS, AttentionOptions
from megazero.kernels.selection.backends import triton_kernels
from megazero.kernels.selection.probes import probes
from tests.kernels.ahead_of_time import TARGETS, compile_launches
from tests.kernels.workloads import workload

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Head size, type, document masks, dropout. Each chip gets its tiles that take the most memory.
EVERYWHERE = [(64, BF16, True, 0.1), (128, BF16, False, 0.0), (256, FP16, False, 0.0)]
EXACT = (16, FP32, False, 0.0)
ATTENTION_CASES = [
    *((target, case) for target in TARGETS for case in EVERYWHERE),
    ("sm_90", (64, BF16, False, 0.0)),
    ("sm_90", (128, BF16, True, 0.1)),
    ("sm_90", (128, BF16, False, 0.1)),
    ("sm_90", EXACT),
    ("gfx942", (256, FP32, True, 0.1)),
]
# The same, and then whether TMA loads the tiles.
TMA_CASES = [
    ("sm_90", (64, BF16, True, 0.1, True)),
    ("sm_90", (128, BF16, False, 0.0, True)),
    ("sm_90", (128, BF16, True, 0.1, True)),
    ("sm_100", (64, BF16, False, 0.0, True)),
]
# The same, and then a window and a soft cap. Gemma 2's heads have 256 or 128 channels.
CAPPED = (256, FP16, False, 0.0, False, 1024, 50.0)
ATTENTION_CASES += [
    *TMA_CASES,
    *((target, CAPPED) for target in TARGETS if target != "sm_90"),
    ("sm_90", (128, BF16, True, 0.0, False, 1024, 50.0)),
]
CASES = [*ATTENTION_CASES, *((target, None) for target in TARGETS)]
FP8 = ["sm_90", "sm_100"]


def launch_attention(size, dtype, documents, dropout, tma=False, window=None, softcap=None):
    query, key, value = torch.empty(4, 2048, 24, size, dtype=dtype).split([16, 4, 4], dim=2)
    starts = torch.zeros(4, 2048, dtype=torch.int32) if documents else None
    seeds = torch.zeros(4, 16, dtype=torch.int32)
    inputs = [x.requires_grad_() for x in (query, key, value)]
    options = AttentionOptions(starts, dropout, seeds, window, softcap=softcap)
    out = triton_kernels().attention(*inputs, options, tma)
    torch.autograd.grad(out, inputs, torch.empty_like(out))


def launch_the_rest():
    wide = {"hidden_size": 8192, "ffn_hidden_size": 4096, "head_size": 128, "vocab_size": 5000}
    gpt = workload(BF16, activation="gelu_tanh", norm="layernorm", linear_bias=True, **wide)
    other = workload(BF16, activation="gelu", rotary_interleaved=True, rotary_percent=0.5, **wide)
    forms = [(gpt, op) for op in (*gpt.operations, "swiglu") if op != "attention"]
    forms += [(other, op) for op in ("norm", "bias_gelu", "rope", "split_qkv")]
    plain = workload(
        BF16,
        norm="layernorm",
        linear_bias=True,
        hidden_dropout=0,
        positions="learned",
        qkv_bias=True,
        **wide,
    )
    forms += [(plain, op) for op in ("add_norm", "split_qkv")]
    forms += [(workload(BF16, activation=name, **wide), "geglu") for name in GEGLU_FORMS]
    for shapes, op in forms:
        next(probes(op, shapes, torch.device("cpu"))).bind(getattr(triton_kernels(), op))()
    # Its probe's rows have an odd length, to try the tails. A real gradient's are aligned.
    sums, overflow = torch.zeros(2, 4096, dtype=torch.int64), torch.zeros((), dtype=torch.int64)
    triton_kernels().add_fixed_point(sums, torch.zeros(sums.shape), 2.0**48, 2.0**60, overflow)


def launch_casts():
    for scaling in ("1x128", "128x128", "1x32"):
        triton_kernels().fp8_cast(torch.empty(4096, 4096, dtype=BF16), scaling, True, True)
    joined, grad = (torch.empty(4096, width, dtype=BF16) for width in (8192, 4096))
    for scaling, given in (("1x128", None), ("1x128", grad), ("1x32", grad)):
        triton_kernels().swiglu_fp8_cast(joined, given, scaling, True)


def compile_cases():
    compiled = {}
    for target, case in CASES:
        launch = launch_the_rest if case is None else lambda case=case: launch_attention(*case)
        compiled[target, case] = compile_launches(target, launch)
    return compiled | {(target, "fp8"): compile_launches(target, launch_casts) for target in FP8}
