import pytest
import torch

from megazero.kernels import norm_triton
from tests.kernels import oracle
from tests.kernels.oracle import DEVICE, assert_matches, normal, random_seeds


@pytest.mark.parametrize(("rms", "biased"), [(True, False), (False, True), (False, False)])
@pytest.mark.parametrize("shape", [(3, 13, 101), (3, 2500)])
def test_norms_match_their_definitions(kernels, dtype, rms, biased, shape):
    x, residual = normal(*shape, dtype=dtype) + 1, normal(*shape, dtype=dtype)
    weight, bias = normal(2, shape[-1], dtype=dtype)
    rest = weight, bias if biased else None, 1e-3, rms
    assert_matches(kernels.norm, oracle.norm, x, *rest)
    assert_matches(kernels.add_norm, oracle.add_norm, x, residual, *rest)


def test_a_norm_takes_a_view_and_an_fp32_gain(kernels):
    heads = normal(5, 3, 48, dtype=torch.bfloat16)[:, 1:, :24]
    assert_matches(
        lambda x: kernels.norm(x, torch.ones(24, device=DEVICE), None, 1e-5, True),
        lambda x: oracle.norm(x, 1, None, 1e-5, True),
        heads,
    )


def test_a_backward_program_of_the_norm_may_take_many_tiles(monkeypatch):
    monkeypatch.setattr(norm_triton, "BACKWARD_PROGRAMS", 3)
    arguments = normal(29, 400), *normal(2, 400), 1e-5, False
    assert_matches(norm_triton.norm, oracle.norm, *arguments)


def test_a_bias_gradient_is_summed_in_fp32(kernels):
    x = normal(1024, 8, dtype=torch.bfloat16)
    bias = torch.zeros_like(x[0]).requires_grad_()
    kernels.norm(x, torch.ones_like(bias), bias, 1e-5, False).sum().backward()
    assert bias.grad.tolist() == [1024] * 8  # A sum in bf16 sticks at 256.


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("added", [False, True])
def test_bias_dropout_add_matches_its_definition(kernels, dtype, dropout, biased, added):
    x, residual = normal(2, 35, 131, dtype=dtype)
    bias = normal(131, dtype=dtype) if biased else None
    arguments = x, bias, residual if added else None, dropout, random_seeds(35)
    assert_matches(kernels.bias_dropout_add, oracle.bias_dropout_add, *arguments)


@pytest.mark.parametrize("tanh", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_bias_gelu_matches_its_definition(kernels, dtype, tanh, biased):
    x = 2 * normal(35, 131, dtype=dtype)
    bias = normal(131, dtype=dtype) if biased else None
    assert_matches(kernels.bias_gelu, oracle.bias_gelu, x, bias, tanh)


def test_swiglu_matches_its_definition(kernels, dtype):
    assert_matches(kernels.swiglu, oracle.swiglu, 2 * normal(35, 2 * 131, dtype=dtype))


def test_activations_stay_finite_far_from_zero(kernels):
    x = torch.tensor([[-6e4, -200.0, 200.0, 6e4]], device=DEVICE)
    assert_matches(kernels.bias_gelu, oracle.bias_gelu, x, None, True)
    assert_matches(kernels.swiglu, oracle.swiglu, x)


def rope_matches(kernels, x, angles, interleaved):
    tables = angles.cos().float(), angles.sin().float(), interleaved
    assert_matches(lambda x: kernels.rope(x, *tables), lambda x: oracle.rope(x, *tables), x)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "pairs"), [(24, 12), (21, 3)])
def test_rope_matches_its_definition(kernels, dtype, interleaved, size, pairs):
    x = normal(17, 2, 5, size, dtype=dtype).transpose(0, 1)[:, :, 1:4]
    rope_matches(kernels, x, 3 * normal(2, 17, pairs), interleaved)


def test_rope_in_bf16_tells_late_positions_apart(kernels):
    position = torch.arange(2048, dtype=torch.float64, device=DEVICE)
    angles = (position[:, None] * position.new_tensor([1, 0.01])).expand(2, -1, -1)
    x = torch.ones(2, 2048, 1, 4, dtype=torch.bfloat16, device=DEVICE)
    rope_matches(kernels, x, angles, False)
    rotated = kernels.rope(x, angles.cos().float(), angles.sin().float(), False)
    assert not torch.equal(rotated[:, 256], rotated[:, 257])


def test_no_rows_give_no_rows(kernels):
    def block(x, weight):
        x = kernels.bias_dropout_add(x, weight, x, 0.1, random_seeds(0))
        return kernels.swiglu(
            kernels.bias_gelu(kernels.norm(x, weight, None, 1e-5, True), weight, True)
        )

    out, _, grad_weight = oracle.with_gradients(block, normal(0, 8), normal(8))
    assert out.shape == (0, 4)
    assert grad_weight.tolist() == [0] * 8
