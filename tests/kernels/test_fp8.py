"""The cast to FP8, against its definition."""

import dataclasses
import math

import pytest
import torch

from megazero.config.fp8 import Fp8Config
from megazero.kernels.fp8 import E4M3, quantize, scaled_matmul
from megazero.kernels.selection.backends import torch_kernels, triton_kernels
from megazero.kernels.selection.probes import probes
from megazero.kernels.selection.trial import try_out
from tests.kernels.oracle import DEVICE
from tests.kernels.workloads import workload

BLOCKS = {"1x128": (1, 128), "128x128": (128, 128), "1x32": (1, 32)}


def rounded(x, scaling):
    """Block by block, by the smallest power of two that brings it within range."""
    result, (height, width) = x.double().clone(), BLOCKS[scaling]
    for block in (part for band in result.split(height) for part in band.split(width, 1)):
        if largest := block.abs().max().item():
            scale = 2.0 ** math.ceil(math.log2(largest / torch.finfo(E4M3).max))
            block.copy_((block / scale).float().to(E4M3).double() * scale)
    return result.float()


def heavy_tailed(rows, width):
    x = torch.randn(rows, width) * (4 * torch.randn(rows, 1)).exp() * torch.randn(width).exp()
    x[1], x[2], x[3] = 0, 448 * 2.0**-20, 450 * 2.0**-20  # At a scale's edge, and just past it.
    return x


@pytest.mark.parametrize("scaling", BLOCKS)
def test_both_forms_are_the_definitions_and_both_backends_give_the_same_bits(scaling, dtype):
    x = heavy_tailed(160, 288).clamp(-6e4, 6e4).to(dtype)
    ours, theirs = (k().fp8_cast(x, scaling, True, True) for k in (triton_kernels, torch_kernels))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    plain, transposed = quantize(torch_kernels().fp8_cast, x, scaling, True, True)
    assert torch.equal(plain.exact(), rounded(x, scaling))
    assert torch.equal(transposed.exact(), rounded(x.T, scaling))


@pytest.mark.parametrize("scaling", BLOCKS)
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_an_overflow_reaches_the_product(kernels, scaling, bad):
    x = torch.randn(256, 128).bfloat16()
    x[5, 7] = bad
    (left,), (right,) = (quantize(kernels.fp8_cast, m, scaling, True, False) for m in (x, x[128:]))
    product = scaled_matmul(left, right, torch.empty(256, 128))
    assert product[5].isnan().all() and product[128:].isfinite().all()


@pytest.mark.parametrize("scaling", ["1x128", "1x32"])
def test_swiglu_fused_with_its_casts_gives_the_bits_of_the_two_apart(kernels, scaling, dtype):
    x, grad = (3 * torch.randn(160, width).to(DEVICE, dtype) for width in (512, 256))
    y = kernels.swiglu(x.requires_grad_())
    for given, apart in ((None, y), (grad, *torch.autograd.grad(y, x, grad))):
        fused = kernels.swiglu_fp8_cast(x.detach(), given, scaling, True)
        wanted = kernels.fp8_cast(apart.detach(), scaling, True, True)
        torch.testing.assert_close(fused, wanted, rtol=0, atol=0)


def test_the_start_up_check_passes_the_fused_cast_and_refuses_a_wrong_gradient(dtype):
    right = triton_kernels().swiglu_fp8_cast
    shapes = dataclasses.replace(workload(dtype), fp8=Fp8Config())
    candidates = {"right": right, "swapped": lambda x, *rest: right(x.roll(128, 1), *rest)}
    inputs = probes("swiglu_fp8_cast", shapes, DEVICE)
    verdicts = try_out(candidates, inputs, DEVICE, timed=False, deterministic=True)
    assert verdicts["right"] == 0 and "off the reference" in verdicts["swapped"]


def test_mx_scales_lie_in_cublass_tiles_of_128_by_4():
    exponents = torch.randint(100, 140, (256, 12))
    x = (2.0 ** (exponents - 127 + 8)).repeat_interleave(32, 1)
    _, scales = torch_kernels().fp8_cast(x, "1x32", True, False)
    outer, inner = torch.arange(256)[:, None], torch.arange(12)
    tile = outer // 128 * 3 + inner // 4
    offsets = 512 * tile + outer % 32 * 16 + outer % 128 // 32 * 4 + inner % 4
    assert torch.equal(scales.flatten()[offsets], exponents.to(torch.uint8))
