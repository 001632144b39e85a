from functools import partial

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
    assert_matches(kernels.add_norm, oracle.add_norm, x, residual, *rest, None, False)


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize(("next_biased", "copy"), [(False, False), (False, True), (True, False)])
def test_a_norm_passes_the_residual_stream_on(kernels, dtype, added, next_biased, copy):
    x, residual = normal(2, 23, 101, dtype=dtype)
    weight, bias, next_bias = normal(3, 101, dtype=dtype)
    rest = weight, bias, 1e-3, False, next_bias if next_biased else None, copy
    assert_matches(kernels.add_norm, oracle.add_norm, x, residual if added else None, *rest)


@pytest.mark.parametrize("added", [False, True])
def test_a_copied_stream_may_be_overwritten(kernels, added):
    def branch(add_norm, x, residual, weight):
        y, stream = add_norm(x, residual if added else None, weight, None, 1e-3, True, None, True)
        return stream.add_(y) if add_norm is kernels.add_norm else stream + y, 1 * residual

    arguments = *normal(2, 9, 16), normal(16)
    assert_matches(partial(branch, kernels.add_norm), partial(branch, oracle.add_norm), *arguments)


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


VECTOR_USES = {
    "gain": lambda k, x, v: k.norm(x, v, None, 1e-5, True),
    "norm's bias": lambda k, x, v: k.norm(x, x[0], v, 1e-5, False),
    "stream's bias": lambda k, x, v: sum(k.add_norm(x, x, x[0], None, 1e-5, True, v, False)),
    "dropout's bias": lambda k, x, v: k.bias_dropout_add(x, v, x, 0.0, None),
    "GELU's bias": lambda k, x, v: k.bias_gelu(64 * x, v, False),
    "QKV bias": lambda k, x, v: torch.cat(
        k.split_qkv(x.view(1, -1, 4, 2), 1, v, None, False), dim=2
    ),
}


@pytest.mark.parametrize("use", VECTOR_USES)
def test_a_vectors_gradient_is_never_rounded_to_16_bits(kernels, use):
    x = torch.ones(1025, 8, dtype=torch.bfloat16, device=DEVICE)
    vector = torch.zeros_like(x[0]).requires_grad_()
    vector.grad_dtype = torch.float32
    VECTOR_USES[use](kernels, x, vector).sum().backward()
    # A sum in bf16 sticks at 256, and the nearest bf16 number is 1,024.
    assert vector.grad.tolist() == pytest.approx([1025] * 8, rel=2e-5)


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


@pytest.mark.parametrize("form", ["tanh", "exact", "quick"])
def test_geglu_matches_its_definition(kernels, dtype, form):
    assert_matches(kernels.geglu, oracle.geglu, 2 * normal(35, 2 * 131, dtype=dtype), form)


def test_activations_stay_finite_far_from_zero(kernels):
    x = torch.tensor([[-6e4, -200.0, 200.0, 6e4]], device=DEVICE)
    assert_matches(kernels.bias_gelu, oracle.bias_gelu, x, None, True)
    assert_matches(kernels.swiglu, oracle.swiglu, x)
    for form in ("tanh", "exact", "quick"):
        assert_matches(kernels.geglu, oracle.geglu, torch.cat([x, x.sign()], 1), form)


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


@pytest.mark.parametrize("joined", [False, True], ids=["apart", "joined"])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("pairs", "interleaved"), [(0, False), (6, False), (4, True)])
def test_the_qkv_split_matches_its_definition(kernels, joined, biased, pairs, interleaved):
    """The gradients come as three tensors, or as Triton's attention leaves them: side by side."""
    qkv, grad = (normal(2, 67, 7, 12, dtype=torch.bfloat16) for _ in range(2))
    bias, angles = normal(7 * 12).requires_grad_(), 3 * normal(2, 67, pairs)
    rotary = (angles.cos(), angles.sin()) if pairs else None
    exact = qkv.double().requires_grad_()
    wanted = oracle.split_qkv(exact, 2, rotary, interleaved)
    torch.autograd.backward(wanted, grad.double().split([3, 2, 2], dim=2))

    got = kernels.split_qkv(qkv.requires_grad_(), 2, bias if biased else None, rotary, interleaved)
    grads = [part if joined else part.clone() for part in grad.split([3, 2, 2], dim=2)]
    torch.autograd.backward(got, grads)
    for ours, theirs in zip((*got, qkv.grad), (*wanted, exact.grad), strict=True):
        oracle.assert_near(ours, theirs)
    if biased:
        oracle.assert_near(bias.grad, qkv.grad.double().sum((0, 1)).flatten())
    if pairs:  # Or a view of the values would keep the unrotated queries and keys in memory.
        assert all(part.untyped_storage().nbytes() == part.nbytes for part in got)


def test_no_rows_give_no_rows(kernels):
    def block(x, weight):
        x = kernels.bias_dropout_add(x, weight, x, 0.1, random_seeds(0))
        return kernels.swiglu(
            kernels.bias_gelu(kernels.norm(x, weight, None, 1e-5, True), weight, True)
        )

    out, _, grad_weight = oracle.with_gradients(block, normal(0, 8), normal(8))
    assert out.shape == (0, 4)
    assert grad_weight.tolist() == [0] * 8
