"""Matrices in FP8 with a scale for each block, as in DeepSeek-V3 and in MX, and their products.

A scale is the smallest power of two that brings its block within the type's range, so it depends
on nothing outside that block. A block with an infinity or a NaN becomes all NaN: the cast itself
would saturate, and hide the overflow.

For a matrix [rows, inner] whose blocks run along `inner`, the scales lie as cuBLAS reads them:

    1x128    fp32 [inner / 128, rows]
    128x128  fp32 [rows / 128, inner / 128 rounded up to 4]
    1x32     exponents, uint8 [rows / 128, inner / 128, row % 32, row % 128 / 32, inner % 128 / 32]
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megazero.config.fp8 import Fp8Config
from megazero.kernels.activation import swiglu
from megazero.kernels.interface import Fp8Cast, Scaling
from megazero.kernels.matmul import matmul

TILE = 128
E4M3 = torch.float8_e4m3fn  # With scales by blocks, PyTorch multiplies no other type.
TOP_EXPONENT = 8  # Its largest value is 1.75 times 2 to this.
# In the bits of an fp32. Adding the last carries into the exponent from above 1.75.
MAGNITUDE, INFINITY, NAN, ABOVE_LARGEST = 0x7FFFFFFF, 0x7F800000, 0x7FC00000, 0x1FFFFF
NAN_EXPONENT = 255


def scalings(config: Fp8Config) -> tuple[Scaling, Scaling]:
    """Of an activation or a gradient, and of a weight."""
    return ("1x32", "1x32") if config.recipe == "mxfp8" else ("1x128", "128x128")


class Quantized(NamedTuple):
    values: Tensor  # FP8 [rows, inner]
    scales: Tensor
    scaling: Scaling

    def exact(self) -> Tensor:
        """What it stands for, in fp32."""
        (rows, inner), scales = self.values.shape, self.scales
        if self.scaling == "1x128":
            scales = scales.T
        elif self.scaling == "128x128":
            scales = scales.repeat_interleave(TILE, 0)
        else:
            scales = _power_of_two(scales.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2).int())
        spread = scales[:rows].repeat_interleave(_block(self.scaling), 1)
        return self.values.float().mul_(spread[:, :inner])


def quantize(
    cast: Fp8Cast, x: Tensor, scaling: Scaling, plain: bool, transposed: bool
) -> list[Quantized]:
    """Of x and of x.T, those that are asked for."""
    return as_quantized(cast(x.detach(), scaling, plain, transposed), scaling)


def as_quantized(results: Sequence[Tensor], scaling: Scaling) -> list[Quantized]:
    """From what a cast gives."""
    pairs = zip(results[::2], results[1::2], strict=True)
    return [Quantized(values.view(E4M3), scales, scaling) for values, scales in pairs]


def stacked_scales(scales: Tensor, scaling: Scaling) -> Tensor:
    """From those of several activations, [count, ...], to those of them all, one above another."""
    return scales.transpose(0, 1).flatten(1) if scaling == "1x128" else scales.flatten(0, 1)


def scales_of_rows(scales: Tensor, scaling: Scaling, rows: slice) -> Tensor:
    """Of an activation's. The rows must be whole tiles."""
    if scaling == "1x128":
        # `contiguous` would leave the stride of a dimension of 1, which PyTorch checks.
        return scales[:, rows].clone(memory_format=torch.contiguous_format)
    return scales[rows.start // TILE : rows.stop // TILE]


def side_by_side(values: Tensor, scales: Tensor, scaling: Scaling) -> Quantized:
    """One matrix, from the bytes [count, rows, inner] and the scales of several in whole tiles."""
    words = values.view(torch.int64).transpose(0, 1).flatten(1)  # Bytes would be copied singly.
    joined = scales.flatten(0, 1) if scaling == "1x128" else scales.transpose(0, 1).flatten(1, 2)
    return Quantized(words.view(E4M3), joined.contiguous(), scaling)


def fp8_cast(x: Tensor, scaling: Scaling, plain: bool, transposed: bool) -> tuple[Tensor, ...]:
    wanted = [x] * plain + [x.T] * transposed
    return tuple(result for matrix in wanted for result in _cast(matrix, scaling))


def swiglu_fp8_cast(
    x: Tensor, grad: Tensor | None, scaling: Scaling, transposed: bool
) -> tuple[Tensor, ...]:
    if grad is None:
        return fp8_cast(swiglu(x), scaling, True, transposed)
    gate, up = x.chunk(2, dim=-1)
    halves = torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)
    return fp8_cast(torch.cat(halves, dim=-1), scaling, True, transposed)


def scaled_matmul(
    left: Quantized, right: Quantized, out: Tensor, bias: Tensor | None = None
) -> Tensor:
    """out = left @ right.T + bias. On the CPU the products are exact, which is the reference."""
    if out.is_cpu:
        return exact_matmul(left, right, out, bias)
    fused = None if bias is None or out.dtype == torch.float32 else bias
    torch.ops.aten._scaled_mm_v2.out(
        left.values, right.values.T, *_scales(left), *_scales(right), fused, out.dtype, out=out
    )
    return out if bias is None or bias is fused else out.add_(bias)


def exact_matmul(left: Quantized, right: Quantized, out: Tensor, bias: Tensor | None) -> Tensor:
    return out.copy_(matmul(left.exact(), right.exact().T, None if bias is None else bias.float()))


def _scales(x: Quantized) -> tuple[list[Tensor], list[int], list[int]]:
    """As the operator takes them: with their kind, and their swizzle."""
    kind = [getattr(F.ScalingType, f"BlockWise{x.scaling}").value]
    if x.scaling != "1x32":
        return [x.scales.T], kind, []
    exponents = x.scales.view(torch.float8_e8m0fnu).flatten()
    return [exponents], kind, [F.SwizzleType.SWIZZLE_32_4_4.value]


def _block(scaling: Scaling) -> int:
    return 32 if scaling == "1x32" else TILE


def _power_of_two(exponents: Tensor, *, inverse: bool = False) -> Tensor:
    """From biased exponents, as fp32 has them."""
    bits = (254 - exponents if inverse else exponents) << 23
    return bits.masked_fill_(exponents == NAN_EXPONENT, NAN).view(torch.float32)


def _cast(x: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    rows, inner = x.shape
    padded = F.pad(x.float(), (0, -inner % TILE, 0, -rows % TILE)).contiguous()
    blocks = padded.unflatten(1, (-1, _block(scaling)))
    largest = (blocks.view(torch.int32) & MAGNITUDE).amax(2)  # As integers, NaN is the largest.
    if scaling == "128x128":
        largest = largest.unflatten(0, (-1, TILE)).amax(1).repeat_interleave(TILE, 0)
    exponents = (((largest + ABOVE_LARGEST) >> 23) - TOP_EXPONENT).clamp_(min=1)
    exponents.masked_fill_(largest >= INFINITY, NAN_EXPONENT)
    scaled = blocks * _power_of_two(exponents, inverse=True)[..., None]
    values = scaled.flatten(1)[:rows, :inner].to(E4M3).contiguous().view(torch.uint8)
    if scaling == "1x128":
        return values, _power_of_two(exponents[:rows]).T.contiguous()
    if scaling == "128x128":
        return values, F.pad(_power_of_two(exponents[::TILE]), (0, -exponents.shape[1] % 4))
    tiles = exponents.to(torch.uint8).view(-1, 4, 32, exponents.shape[1] // 4, 4)
    return values, tiles.permute(0, 3, 2, 1, 4).contiguous()
