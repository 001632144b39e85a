"""Every kernel compiles for each chip, fits it, and uses it well."""

import re

import pytest
import torch

from megazero.kernels.backends import triton_kernels
from megazero.kernels.probes import probes
from tests.kernels.ahead_of_time import TARGETS, compile_launches
from tests.kernels.workloads import workload
from tests.ranks import run_ranks

ATTENTION_KERNELS = ["attend", "query_gradient", "key_value_gradients"]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Head size, type, document masks, dropout. Each chip gets its tiles that take the most memory.
EVERYWHERE = [(64, BF16, True, 0.1), (128, BF16, False, 0.0), (256, FP16, False, 0.0)]
ATTENTION_CASES = [
    *((target, case) for target in TARGETS for case in EVERYWHERE),
    ("sm_90", (64, BF16, False, 0.0)),
    ("sm_90", (128, BF16, True, 0.1)),
    ("sm_90", (128, BF16, False, 0.1)),
    ("gfx942", (256, FP32, True, 0.1)),
]
CASES = [*ATTENTION_CASES, *((target, None) for target in TARGETS)]

pytestmark = pytest.mark.timeout(900)  # The first test waits for all the compiling.


def launch_attention(size, dtype, documents, dropout):
    query, key, value = torch.empty(4, 2048, 24, size, dtype=dtype).split([16, 4, 4], dim=2)
    starts = torch.zeros(4, 2048, dtype=torch.int32) if documents else None
    seeds = torch.zeros(4, 16, dtype=torch.int32)
    inputs = [x.requires_grad_() for x in (query, key, value)]
    out = triton_kernels().attention(*inputs, starts, dropout, seeds)
    torch.autograd.grad(out, inputs, torch.empty_like(out))


def launch_the_rest():
    wide = {"hidden_size": 4096, "ffn_hidden_size": 4096, "head_size": 128, "vocab_size": 5000}
    gpt = workload(BF16, activation="gelu_tanh", norm="layernorm", linear_bias=True, **wide)
    other = workload(BF16, activation="gelu", rotary_interleaved=True, rotary_percent=0.5, **wide)
    forms = [(gpt, op) for op in (*gpt.operations, "swiglu") if op != "attention"]
    for shapes, op in [*forms, (other, "norm"), (other, "bias_gelu"), (other, "rope")]:
        next(probes(op, shapes, torch.device("cpu"))).bind(getattr(triton_kernels(), op))()


def compile_unclaimed(claims):
    """Each process takes the next case that no other has."""
    compiled = {}
    for number, (target, case) in enumerate(CASES):
        try:
            (claims / str(number)).mkdir()
        except FileExistsError:
            continue
        launch = launch_the_rest if case is None else lambda case=case: launch_attention(*case)
        compiled[target, case] = compile_launches(target, launch)
    return compiled


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    claims = tmp_path_factory.mktemp("claims")
    environment = {"TRITON_INTERPRET": "0"}
    first, second = run_ranks(2, compile_unclaimed, claims, timeout=850, environment=environment)
    return first | second


@pytest.mark.parametrize(("target", "case"), CASES, ids=str)
def test_kernels_fit_the_chip_and_use_no_atomics(compiled, target, case):
    assert compiled[target, case]
    for kernel in compiled[target, case]:
        assert kernel.shared_bytes <= 1024 * TARGETS[target].shared_kib, kernel.name
        assert kernel.tensor_memory_columns <= 512, kernel.name
        assert kernel.threads <= 1024, kernel.name
        assert not re.search(r"\b(atom|red)\.|_atomic_", kernel.assembly), kernel.name


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_is_among_those_compiled(compiled, target, pytestconfig):
    launched = set()
    for file in (pytestconfig.rootpath / "kernels").glob("*_triton.py"):
        launched |= set(re.findall(r"\blaunch(?:_tiles)?\(\s*(_\w+)", file.read_text()))
    assert {kernel.name for kernel in compiled[target, None]} == launched


@pytest.mark.parametrize(
    ("target", "case"), [c for c in ATTENTION_CASES if c[1][1] != FP32], ids=str
)
def test_attention_uses_the_tensor_cores(compiled, target, case):
    assert [kernel.name for kernel in compiled[target, case]] == ATTENTION_KERNELS
    for kernel in compiled[target, case]:
        assert TARGETS[target].tensor_core_instruction in kernel.assembly, kernel.name


def test_fp32_attention_is_not_rounded_to_tf32():
    kernels = compile_launches("sm_90", lambda: launch_attention(16, FP32, False, 0.0))
    assert [kernel.name for kernel in kernels if "tf32" not in kernel.assembly] == ATTENTION_KERNELS


@pytest.mark.parametrize(
    "case", [c for t, c in CASES if t == "sm_90" and (c is None or c[0] <= 128)], ids=str
)
def test_bf16_kernels_spill_nothing_and_load_16_bytes_at_a_time_on_an_h100(compiled, case):
    for kernel in compiled["sm_90", case]:
        assert kernel.stack_bytes == 0, kernel.name
        if kernel.name != "_sum_ranges":  # It reads one number for each 8,192.
            assert re.search(r"ld\.global\S*\.v4\.b32", kernel.assembly), kernel.name
        if case is not None:
            assert "cp.async.cg" in kernel.assembly, f"{kernel.name} does not prefetch"
