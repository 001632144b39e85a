"""Every kernel compiles for each chip, fits it, and uses it well."""

import re

import pytest

from tests.kernels.ahead_of_time import TARGETS
from tests.kernels.compiling import (
    ATTENTION_CASES,
    BF16,
    CASES,
    EXACT,
    FP8,
    FP32,
    TMA_CASES,
    compile_cases,
)
from tests.ranks import run_ranks

ATTENTION_KERNELS = ["attend", "query_gradient", "key_value_gradients"]

pytestmark = pytest.mark.timeout(1300)  # The first test waits for all the compiling.


@pytest.fixture(scope="module")
def compiled():
    return run_ranks(1, compile_cases, timeout=1200, environment={"TRITON_INTERPRET": "0"})[0]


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
    assert {kernel.name for kernel in compiled[target, None]} == launched - {
        "_cast",
        "_swiglu_cast",
    }


@pytest.mark.parametrize("target", FP8)
def test_the_fp8_cast_rounds_in_hardware_and_moves_16_bytes_at_a_time(compiled, target):
    assert len(compiled[target, "fp8"]) == 6
    for kernel in compiled[target, "fp8"]:
        assert not kernel.stack_bytes and kernel.shared_bytes <= 64 * 1024
        assert re.search(r"cvt\.rn\.satfinite\.e4m3x2\.f32", kernel.assembly)
        assert all(re.search(rf"{x}\.global\S*\.v4\.b32", kernel.assembly) for x in ("ld", "st"))


@pytest.mark.parametrize(
    ("target", "case"), [c for c in ATTENTION_CASES if c[1][1] != FP32], ids=str
)
def test_attention_uses_the_tensor_cores(compiled, target, case):
    assert [kernel.name for kernel in compiled[target, case]] == ATTENTION_KERNELS
    for kernel in compiled[target, case]:
        assert TARGETS[target].tensor_core_instruction in kernel.assembly, kernel.name


def test_fp32_attention_is_not_rounded_to_tf32(compiled):
    kernels = compiled["sm_90", EXACT]
    assert [kernel.name for kernel in kernels if "tf32" not in kernel.assembly] == ATTENTION_KERNELS


@pytest.mark.parametrize(
    "case",
    [
        c
        for t, c in CASES
        if t == "sm_90" and (c is None or c[1] == BF16) and (t, c) not in TMA_CASES
    ],
    ids=str,
)
def test_bf16_kernels_spill_nothing_and_load_16_bytes_at_a_time_on_an_h100(compiled, case):
    for kernel in compiled["sm_90", case]:
        assert kernel.stack_bytes == 0, kernel.name
        if kernel.name != "_sum_ranges":  # It reads one number for each 8,192.
            assert re.search(r"ld\.global\S*\.v4\.b32", kernel.assembly), kernel.name
        if case is not None:
            assert "cp.async.cg" in kernel.assembly, f"{kernel.name} does not prefetch"


@pytest.mark.parametrize(("target", "case"), TMA_CASES, ids=str)
def test_tma_loads_the_tiles_and_two_programs_fit_an_h100s_sm(compiled, target, case):
    for kernel in compiled[target, case]:
        assert "cp.async.bulk.tensor" in kernel.assembly, kernel.name
        if target == "sm_90":
            assert kernel.stack_bytes == 0, kernel.name
            assert 2 * kernel.registers * kernel.threads <= 2**16, kernel.name
            # The SM has 228 KiB, and keeps one for each program.
            assert 2 * (kernel.shared_bytes + 1024) <= 228 * 1024, kernel.name
