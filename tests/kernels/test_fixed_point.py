"""Adding fp32 values to integer sums, against Python's integers."""

import math

import pytest
import torch

from tests.kernels.oracle import DEVICE


def add(kernels, total, x, scale=2.0**48, limit=2.0**58):
    overflow = torch.zeros((), dtype=torch.int64, device=DEVICE)
    kernels.add_fixed_point(total, x, scale, limit, overflow)
    return overflow.item()


@pytest.mark.parametrize("shape", [(1, 70_001), (5, 1500), (3, 1)])
def test_it_rounds_to_even_and_leaves_the_other_columns_alone(kernels, shape):
    x = torch.randn(shape) * 10 ** (18 * torch.rand(shape) - 16)
    x.view(-1)[:3] = torch.tensor([0.5, -1.5, 2**22 + 0.5]) * 2.0**-48
    before = torch.randint(-(2**60), 2**60, (shape[0], shape[1] + 3))
    total = before.to(DEVICE, copy=True)
    assert add(kernels, total[:, 2:-1], x.to(DEVICE)) == 0
    wanted = [[0, 0, *(round(value * 2**48) for value in row), 0] for row in x.tolist()]
    assert (total.cpu() - before).tolist() == wanted


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38, -1024.0])
def test_a_value_that_is_not_below_the_limit_raises_the_flag(kernels, value):
    x = torch.full((2, 3000), -1023.9, device=DEVICE)
    total = torch.zeros_like(x, dtype=torch.int64)
    assert add(kernels, total, x) == 0
    x[0, 1777] = value
    assert add(kernels, total, x) == 1
