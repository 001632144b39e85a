"""One adapter's own arithmetic."""

import pytest
import torch

from megazero.distributed.group import Group
from megazero.sharding.boxes import Box, LocalChunk
from megazero.sharding.initialization import initialize
from megazero.sharding.spec import ParamSpec, Segment
from megazero.tensor_parallel.context import TensorParallel
from megazero.tensor_parallel.lora import Adapter

WIDTH = 64


def make_adapter(dropout):
    """On two fused matrices, with A and B such that each gives its own dropped input back."""
    parallel = TensorParallel(Group.alone(), False, torch.float32, torch.device("cpu"))
    segments = Segment("gate", WIDTH), Segment("up", WIDTH)
    weight = ParamSpec("", (2 * WIDTH, WIDTH), None, 0, segments)
    adapter = Adapter(parallel, "up", weight, [0, 1], rank=WIDTH, alpha=WIDTH, dropout=dropout)
    for sharded in parallel.declared:
        sharded.bind(torch.eye(WIDTH).repeat(2, 1))
        sharded.main_grad = torch.empty(2 * WIDTH, WIDTH)
    return adapter, parallel.declared


def test_each_matrix_drops_its_own_share_and_backward_uses_the_same_masks():
    adapter, (a, b) = make_adapter(0.25)
    seeds, ones = torch.arange(500, dtype=torch.int32), torch.ones(500, WIDTH)
    masks = adapter.add_output(torch.zeros(500, 2 * WIDTH), ones, seeds).chunk(2, dim=1)
    for mask in masks:
        assert mask.unique().tolist() == pytest.approx([0, 1 / 0.75])
        assert mask.mean() == pytest.approx(1, abs=0.02)
    assert (masks[0] * masks[1]).mean() == pytest.approx(1, abs=0.03)  # They are independent.

    generator = torch.Generator().manual_seed(0)
    for sharded in (a, b):
        sharded.param.data.normal_(generator=generator)
    x = torch.randn(500, WIDTH, generator=generator).requires_grad_()
    grad, grad_x = torch.randn(500, 2 * WIDTH, generator=generator), torch.zeros(500, WIDTH)
    adapter.add_gradients(grad_x, grad, x.detach(), seeds)
    parts = zip(masks, a.param.chunk(2), b.param.chunk(2), strict=True)
    torch.cat([(x * mask) @ own_a.T @ own_b.T for mask, own_a, own_b in parts], 1).backward(grad)
    for got, want in ((grad_x, x.grad), (a.main_grad, a.param.grad), (b.main_grad, b.param.grad)):
        assert (got - want).norm() < 1e-5 * want.norm()


def test_a_starts_uniform_within_pefts_bound_and_b_at_zero():
    _, sharded_params = make_adapter(0)
    a, b = (torch.full(sharded.spec.shape, torch.nan) for sharded in sharded_params)
    for sharded, values in zip(sharded_params, (a, b), strict=True):
        initialize(LocalChunk(sharded.spec, Box.whole(sharded.spec.shape), values, True), seed=1)
    quartiles = a.quantile(torch.linspace(0, 1, 5)) * WIDTH**0.5
    assert quartiles.tolist() == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.04)
    assert not b.any()
