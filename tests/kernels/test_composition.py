"""The kernels under torch.compile, under recomputation and on meta tensors."""

import functools
import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from megazero.kernels.interface import AttentionOptions
from megazero.kernels.selection.backends import torch_kernels, triton_kernels
from megazero.kernels.selection.probes import probes
from tests.kernels.oracle import DEVICE, normal, random_seeds, starts_of, with_gradients
from tests.kernels.workloads import workload


def block(kernels, masks, x, weight, bias):
    starts, seeds, cos, sin = masks
    heads = kernels.norm(x, weight, bias, 1e-5, False).view(1, 20, 4, 8)
    query, key, value = kernels.split_qkv(heads, 1, bias, (cos, sin), False)
    key = kernels.rope(key, cos, sin, True)
    attended = [
        kernels.attention(query, key, value, AttentionOptions(starts, 0.1, seeds[None, :2])),
        kernels.attention(query, key, value, AttentionOptions()),
    ]
    local = kernels.attention(query, key, value, AttentionOptions(window=5, scale=0.2, softcap=3.0))
    y = torch.cat([attended[0], attended[1] + local], 2).view(20, 32)
    y, x = kernels.add_norm(y, x, weight, None, 1e-5, True, bias, False)
    y = kernels.bias_dropout_add(kernels.bias_gelu(y, bias, True), bias, x, 0.1, seeds)
    y = kernels.bias_dropout_add(y, bias, None, 0.0, None)
    return kernels.swiglu(y) + kernels.geglu(y, "quick")


def block_and_inputs(kernels):
    masks = starts_of([7, 13]), random_seeds(20), normal(1, 20, 4), normal(1, 20, 4)
    return functools.partial(block, kernels, masks), (normal(20, 32), normal(32), normal(32))


def test_a_block_compiles_as_one_graph(kernels):
    function, inputs = block_and_inputs(kernels)
    # Inductor's C++ takes the CPU most of a minute, and traces no differently.
    backend = "inductor" if DEVICE.type == "cuda" else "aot_eager"
    compiled = torch.compile(lambda *x: function(*x), fullgraph=True, backend=backend)
    expected = with_gradients(function, *inputs)
    torch.testing.assert_close(with_gradients(compiled, *inputs), expected, rtol=1e-4, atol=1e-4)
    torch.compiler.reset()


def test_recomputation_changes_no_bit(kernels):
    function, inputs = block_and_inputs(kernels)
    recomputed = functools.partial(checkpoint, function, use_reentrant=False)
    expected = with_gradients(function, *inputs)
    torch.testing.assert_close(with_gradients(recomputed, *inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("operation", vars(torch_kernels()))
def test_pytorchs_kernels_run_on_meta_tensors(operation):
    probe = next(probes(operation, workload(torch.bfloat16), torch.device("cpu")))
    function = getattr(torch_kernels(), operation)
    on_meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), probe.arguments)

    def outline(result):
        tensors = result if isinstance(result, tuple) else [result]
        return [x if x is None else (x.shape, x.dtype) for x in tensors]

    assert outline(function(*on_meta)) == outline(function(*probe.arguments))


@pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="the caller has switched it on")
def test_the_interpreter_leaves_nothing_switched_on():
    def state():
        return tl.load, tl.core.reduce, tl.tensor.__add__, triton.JITFunction.__call__

    before = state()
    triton_kernels().norm(torch.ones(2, 4), torch.ones(4), None, 1e-5, True)
    assert state() == before
    assert "TRITON_INTERPRET" not in os.environ
    assert not triton.knobs.runtime.interpret


def test_the_default_on_the_cpu_does_not_import_triton(pytestconfig):
    program = """
import sys, torch
from megazero.kernels.selection.choice import Group, Workload, choose_kernels
shapes, cpu = Workload.optimizer_only(), torch.device("cpu")
choice = choose_kernels("auto", shapes, cpu, deterministic=True, group=Group.alone())
print(choice.names, choice.notices, "triton" in sys.modules)
"""
    command = [sys.executable, "-c", program]
    printed = subprocess.check_output(command, text=True, timeout=120, cwd=pytestconfig.rootpath)
    assert printed.strip() == "{'sum_squares': 'torch', 'adamw': 'torch'} () False"
