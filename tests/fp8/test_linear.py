"""For the same inputs, every layout multiplies the same rounded operands, bit for bit."""

import itertools
import os
from types import SimpleNamespace

import pytest
import torch

from megazero.config.fp8 import Fp8Config
from megazero.distributed.topology import Topology
from megazero.kernels.fp8 import scaled_matmul, scalings
from megazero.kernels.selection.backends import torch_kernels
from megazero.sharding.parameter import DeferredGradients
from megazero.tensor_parallel import fp8
from megazero.tensor_parallel.context import TensorParallel
from megazero.tensor_parallel.fp8 import Fp8Matmuls
from megazero.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear
from tests.kernels.test_fp8 import rounded
from tests.ranks import run_ranks

SIZE = 512  # Tokens, inputs and outputs.


def given():
    """x, the weight and the output's gradient, with tails so heavy that every scale matters."""
    generator = torch.Generator().manual_seed(0)
    signs, sizes = torch.randn(2, 3, SIZE, SIZE, generator=generator)
    return signs * (5 * sizes).exp()


def operands_in(config, topology, column, sequence_parallel, rounds, micro_batches, deferred):
    """The values that each matmul's operands stand for, in the order of their use."""
    group, seen = topology.tensor, []
    parallel = TensorParallel(
        group, sequence_parallel, torch.float32, topology.device, rounds=rounds
    )
    kind = ColumnParallelLinear if column else RowParallelLinear
    linear = kind(SimpleNamespace(parallel=parallel, init_std=1), SIZE, SIZE)
    linear.fp8 = Fp8Matmuls(parallel, linear.sharded_params, config, torch_kernels().fp8_cast)
    (sharded,), (x, weight, grad) = linear.sharded_params, given()
    sharded.bind(weight.chunk(group.size, 1 - column)[group.rank].contiguous())
    sharded.main_grad = torch.empty_like(sharded.param)

    def record(left, right, out, bias=None):
        seen.append((left.exact(), right.exact()))
        return scaled_matmul(left, right, out, bias)

    fp8.scaled_matmul = record
    for pair in zip(x.chunk(micro_batches), grad.chunk(micro_batches), strict=True):
        whole, split = pair if column else pair[::-1]
        whole, split = parallel.own_tokens(whole), split.chunk(group.size, 1)[group.rank]
        own_x, own_grad = (whole, split) if column else (split, whole)
        sharded.deferred = DeferredGradients() if deferred else None
        linear(own_x.clone().requires_grad_()).backward(own_grad.contiguous())
        if deferred:
            sharded.deferred.run()
    return seen, sharded.main_grad


def is_part(operand, whole):
    """Whether it is a box of `whole`, which only has cuts at multiples of 64."""
    rows, inner = operand.shape
    corners = itertools.product(range(0, SIZE - rows + 1, 64), range(0, SIZE - inner + 1, 64))
    return any(torch.equal(operand, whole[r : r + rows, c : c + inner]) for r, c in corners)


def check_layouts(config):
    topology = Topology(tensor=int(os.environ["WORLD_SIZE"]))
    (x, x_t), (w, w_t), (g, g_t) = (
        (rounded(tensor, scaling), rounded(tensor.T, scaling))
        for tensor, scaling in zip(given(), scalings(config) * 2, strict=False)
    )
    cuts = [(False, 0), (True, 0), (True, 1)] if topology.tensor.size > 1 else [(False, 0)]
    # With one micro-batch a rank's tokens are whole tiles, and are gathered in FP8.
    for column, cut, count, deferred in itertools.product(
        (True, False), cuts, (1, 4), (False, True)
    ):
        seen, wgrad = operands_in(config, topology, column, *cut, count, deferred)
        products = [
            [is_part(left, a) and is_part(right, b) for a, b in ((x, w), (g, w_t), (g_t, x_t))]
            for left, right in seen
        ]
        assert all(map(any, products)) and all(map(any, zip(*products, strict=True)))
        wanted = (g_t.double() @ x_t.double().T).chunk(topology.tensor.size, 1 - column)
        assert (wgrad - wanted[topology.tensor.rank]).norm() < 1e-6 * wgrad.norm()


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("config", [Fp8Config(), Fp8Config("mxfp8")], ids=lambda x: x.recipe)
def test_each_operand_is_a_part_of_the_whole_tensors_rounding(config, ranks):
    run_ranks(ranks, check_layouts, config)
