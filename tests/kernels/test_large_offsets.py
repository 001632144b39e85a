import re

import pytest
import torch

from megazero.kernels.interface import AdamSettings, AttentionOptions
from megazero.kernels.selection.backends import torch_kernels, triton_kernels
from tests.kernels import oracle
from tests.kernels.oracle import DEVICE, assert_near, normal

BF16 = torch.bfloat16
WIDTH = 1024
NEEDED_GIB = 30


def on_a_large_gpu(*values):
    enough = DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] > NEEDED_GIB * 2**30
    skip = pytest.mark.skipif(not enough, reason=f"needs a GPU with {NEEDED_GIB} GiB free")
    return pytest.param(*values, marks=[pytest.mark.gpu, skip])


def test_every_program_id_is_widened(pytestconfig):
    source = "".join(file.read_text() for file in (pytestconfig.rootpath / "kernels").glob("*.py"))
    uses = re.findall(r"program_id\(.*?\)(\.to\(tl\.int64\))?", source)
    assert uses and all(uses)


def norm(kernels, x):
    return kernels.norm(x, x.new_ones(WIDTH), None, 1e-5, True)


def dropout(kernels, x):
    seeds = torch.arange(-len(x), 0, dtype=torch.int32, device=DEVICE)
    return kernels.bias_dropout_add(x, None, None, 0.1, seeds)


def gelu(kernels, x):
    return kernels.bias_gelu(x, None, True)


def swiglu(kernels, x):
    return kernels.swiglu(x)


def rope(kernels, x):
    angles = torch.linspace(0, 3, 64, device=DEVICE)
    cos, sin = (table.expand(1, len(x), 64) for table in (angles.cos(), angles.sin()))
    return kernels.rope(x.view(1, len(x), -1, 128), cos, sin, False)[0]


def cross_entropy(kernels, x):
    targets = torch.full((len(x),), 7, device=DEVICE)
    logits = x.detach().clone()
    log_sum_exp = kernels.logit_statistics(logits, targets, 1001)[0]
    kernels.logit_gradients(logits, targets, 1001, log_sum_exp, torch.ones_like(log_sum_exp))
    return logits


@pytest.mark.parametrize("operation", [norm, dropout, gelu, swiglu, rope, cross_entropy])
@pytest.mark.parametrize("rows", [8, on_a_large_gpu(2**31 // WIDTH + 8)])
def test_the_last_rows_equal_pytorchs(operation, rows):
    def last_rows(kernels, x):
        y = operation(kernels, x.requires_grad_())
        grads = torch.autograd.grad(y, x, torch.ones_like(y)) if y.requires_grad else ()
        return [result[-4:].clone() for result in (y, *grads)]

    x = torch.randn(rows, WIDTH, dtype=BF16, device=DEVICE)
    expected = last_rows(torch_kernels(), x[-4:].float())
    for actual, wanted in zip(last_rows(triton_kernels(), x), expected, strict=True):
        assert_near(actual, wanted)


def far_apart(values, axis):
    """A copy whose last index along the axis lies 2^31 elements in. Little memory is touched."""
    strides = list(values.stride())
    strides[axis] = -(-(2**31) // (values.shape[axis] - 1))
    spread = torch.empty_strided(values.shape, strides, dtype=values.dtype, device=DEVICE)
    return spread.copy_(values)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_attention_reaches_beyond_32_bit_offsets(axis):
    inputs = far_apart(normal(3, 5, 3, 48, dtype=BF16), axis).split(16, dim=3)
    oracle.assert_matches(triton_kernels().attention, oracle.attention, *inputs, AttentionOptions())


@pytest.mark.parametrize("start", [5, on_a_large_gpu(2**31 + 5)])
def test_the_optimizer_updates_the_end_of_a_buffer(start):
    values, ranges = normal(4, 5000).abs(), ((start, start + 5000),)
    # Overlapping buffers, of which only the ends are used.
    storage = torch.empty(start + values.numel(), device=DEVICE)
    storage[start:] = values.flatten()
    buffers = [storage[5000 * index :] for index in range(4)]
    one = torch.ones(1, device=DEVICE)
    rest = [AdamSettings(0.1, 0.1, 0.9, 0.95, 1e-8)], one, one[0], 0 * one[0]
    triton_kernels().adamw(*buffers, None, ranges, *rest)
    torch_kernels().adamw(*values, None, ((0, 5000),), *rest)
    assert_near(storage[start:], values.flatten())
    assert_near(triton_kernels().sum_squares(storage, ranges)[0], values[0].square().sum())
