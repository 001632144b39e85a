"""Refuse a card or a build that cannot run the FP8 recipe, and check the matmul of one that can."""

import torch

from megazero.config.fp8 import Fp8Config
from megazero.config.gpus import FP8_RECIPES
from megazero.distributed.group import Group
from megazero.errors import UsageError
from megazero.kernels import fp8
from megazero.kernels.interface import Scaling
from megazero.kernels.selection import trial

_TOKENS, _INPUTS, _OUTPUTS = 256, 640, 384  # In tiles, no multiples of 4, which cuBLAS pads to.


def recipe_for(device: torch.device) -> str | None:
    on_nvidia = device.type == "cuda" and not torch.version.hip
    return FP8_RECIPES.get(torch.cuda.get_device_capability(device)[0]) if on_nvidia else None


def check_fp8(config: Fp8Config, dtype: torch.dtype, device: torch.device, group: Group) -> None:
    """Every member of the group calls this, and all refuse the run if it is wrong on any."""
    card, suited = torch.cuda.get_device_name(device), recipe_for(device)
    if suited != config.recipe:
        remedy = f"use --fp8-recipe {suited}" if suited else "FP8 needs Hopper or Blackwell"
        problem: str | None = f"the {card} lacks it; {remedy}"
    else:
        try:
            problem = _mismatch(config, dtype, device)
        except Exception as error:
            problem = trial.describe(error)
        build = f"torch {torch.__version__} and CUDA {torch.version.cuda}"
        problem = problem and f"with {build}, {problem}; use a build for CUDA 12.9 or later"
    for rank, found in enumerate(group.all_gather_object(problem)):
        if found:
            raise UsageError(f"--fp8-recipe {config.recipe} cannot run on rank {rank}: {found}")


def _mismatch(config: Fp8Config, dtype: torch.dtype, device: torch.device) -> str | None:
    """A linear's three matmuls, against the exact products of the same operands."""
    generator, (rows, weights) = torch.Generator(device).manual_seed(0), fp8.scalings(config)

    def operand(scaling: Scaling, *shape: int) -> list[fp8.Quantized]:
        """Its blocks have very different scales, so that a misplaced one shows."""
        sizes = torch.randint(4, [size // 32 for size in shape], generator=generator, device=device)
        factors = (4.0**-sizes).repeat_interleave(32, 0).repeat_interleave(32, 1)
        factors[::128, ::128] *= 8
        x = torch.randn(shape, generator=generator, device=device) * factors
        return fp8.quantize(fp8.fp8_cast, x, scaling, True, True)

    x, weight = operand(rows, _TOKENS, _INPUTS), operand(weights, _OUTPUTS, _INPUTS)
    grad = operand(rows, _TOKENS, _OUTPUTS)
    bias = torch.randn(_OUTPUTS, generator=generator, device=device).to(dtype)
    products = [(x[0], weight[0], dtype, bias), (grad[0], weight[1], dtype, None)]
    for left, right, result, added in (*products, (grad[1], x[1], torch.float32, None)):
        out = torch.empty((len(left.values), len(right.values)), dtype=result, device=device)
        wanted = fp8.exact_matmul(left, right, out.float().clone(), added)
        # The tensor cores' sums within a block have fewer bits than fp32.
        got = fp8.scaled_matmul(left, right, out, added).bfloat16()
        if problem := trial.mismatch([got], [wanted]):
            return problem
    return None
