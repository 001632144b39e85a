"""Sliding windows, the scores' scale and the soft cap, in PyTorch and in Triton."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from triton.runtime.interpreter import interpreter_builder

from megazero.diagnostics.meta_gpu import MetaGpu
from megazero.errors import UsageError
from megazero.kernels import attention, attention_triton
from megazero.kernels.interface import AttentionOptions
from tests.kernels import oracle
from tests.kernels.oracle import DEVICE, assert_matches, random_seeds, starts_of, with_gradients
from tests.kernels.test_attention import HAS_TMA, WITH_TMA, projections


# In fp32, Triton's tiles have 32 rows and PyTorch's blocks 64.
@pytest.mark.parametrize("window", [1, 2, 32, 33, 66, 98])
def test_a_window_matches_its_definition(kernels, window):
    inputs = projections(1, 99, 1, 1, 24, torch.float32)
    assert_matches(kernels.attention, oracle.attention, *inputs, AttentionOptions(window=window))


@pytest.mark.parametrize(
    "changes",
    [{"scale": 0.37}, {"softcap": 1.5}, {"softcap": 50}, {"softcap": 1e6}, {"softcap": 0.01}],
    ids=str,
)
def test_a_scale_and_a_cap_match_their_definitions(kernels, changes):
    inputs = projections(1, 41, 2, 1, 16, torch.float32)
    assert_matches(kernels.attention, oracle.attention, *inputs, AttentionOptions(**changes))


@pytest.mark.parametrize(("dropout", "softcap"), [(0.0, None), (0.3, 2.0)])
def test_a_window_combines_with_the_other_options(kernels, dtype, dropout, softcap):
    starts, seeds = starts_of([1, 70, 2], [32, 32, 9]), random_seeds(2, 2)
    options = AttentionOptions(starts, dropout, seeds, 21, 0.3, softcap)
    assert_matches(
        kernels.attention, oracle.attention, *projections(2, 73, 2, 1, 16, dtype), options
    )


@pytest.mark.parametrize(
    ("tma", "size", "documents"), [(False, 128, None), (False, 64, [5, 390, 22]), (True, 128, None)]
)
def test_a_window_of_several_full_size_tiles_matches_its_definition(tma, size, documents):
    if tma and not HAS_TMA:
        pytest.skip("this card has no TMA")
    options = AttentionOptions(documents and starts_of(documents), window=203, softcap=3.0)
    inputs = projections(1, 417, 1, 1, size, torch.bfloat16)
    function = WITH_TMA if tma else attention_triton.attention
    assert_matches(function, oracle.attention, *inputs, options)


def test_a_cap_holds_scores_that_would_overflow(kernels):
    query, key, value = projections(1, 40, 1, 1, 16, torch.float16)
    arguments = 200 * query, 200 * key, value, AttentionOptions(softcap=30.0)
    out, *grads = with_gradients(kernels.attention, *arguments)
    oracle.assert_near(out, with_gradients(oracle.attention, *arguments, wide=True)[0])
    assert all(grad.isfinite().all() for grad in grads)


def test_a_window_leaves_dropouts_masks_where_they_are(kernels):
    # With these values, the output is the weights.
    value = torch.eye(100, device=DEVICE)[None, :, None]
    options = AttentionOptions(dropout=0.4, seeds=random_seeds(1, 1))
    whole, windowed = (
        kernels.attention(0 * value, 0 * value, value, options._replace(window=window))[0, :, 0]
        != 0
        for window in (None, 10)
    )
    assert torch.equal(windowed, whole.triu(-9))


@pytest.mark.parametrize("window", [70, 2**40])
def test_a_window_that_covers_the_sequence_is_no_window(kernels, window):
    inputs = projections(1, 70, 1, 1, 16, torch.bfloat16)
    results = (
        with_gradients(kernels.attention, *inputs, AttentionOptions(window=w))
        for w in (window, None)
    )
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "changes", [{"window": 0}, {"scale": -1.0}, {"softcap": 0.0}, {"dropout": 0.1}], ids=str
)
def test_options_without_a_meaning_are_refused(kernels, changes):
    ((name, value),) = changes.items()
    with pytest.raises(UsageError, match=f"{name}.*{value}"):
        kernels.attention(*projections(1, 4, 1, 1, 16, torch.float32), AttentionOptions(**changes))


@pytest.mark.parametrize(
    ("changes", "mode"),
    [({}, "plain"), ({}, "as on a GPU"), ({"dropout": 0.3, "softcap": 2.0}, "compiled")],
    ids=str,
)
def test_pytorchs_recomputed_blocks_match_the_definition(monkeypatch, changes, mode):
    def recomputed(*arguments):
        return checkpoint(attention.attention, *arguments, use_reentrant=False)

    monkeypatch.setattr(attention, "LONGEST_WHOLE_MASK", 16)
    monkeypatch.setattr(attention, "MASK_ROWS", 16)
    if mode == "as on a GPU":
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    if mode == "compiled":
        recomputed = torch.compile(recomputed, fullgraph=True, backend="aot_eager")
    options = AttentionOptions(starts_of([3, 36]), seeds=random_seeds(1, 4), window=7, **changes)
    inputs = projections(1, 39, 4, 2, 16, torch.float32)
    assert_matches(recomputed, oracle.attention, *inputs, options)
    torch.compiler.reset()


def on_meta(length, options):
    inputs = [torch.empty(1, length, n, 16, device="meta").requires_grad_() for n in (2, 1, 1)]
    attention.attention(*inputs, options).sum().backward()


@pytest.mark.parametrize("changes", [{"window": 2000}, {"softcap": 50.0}], ids=str)
def test_pytorch_takes_memory_linear_in_the_sequence(changes):
    def peak_bytes(length):
        with MetaGpu() as gpu:
            on_meta(length, AttentionOptions(**changes))
        return gpu.peak

    assert peak_bytes(8192) <= 2.1 * peak_bytes(4096)


@pytest.mark.parametrize("softcap", [None, 50.0])
def test_pytorch_does_less_work_in_a_narrower_window(softcap, monkeypatch):
    # The counter knows no fused kernel of the CPU, and on meta tensors this one is unfused.
    monkeypatch.setattr(
        attention, "fused_attention", torch.nn.functional.scaled_dot_product_attention
    )

    def flops(window):
        with FlopCounterMode(display=False) as counter:
            on_meta(1024, AttentionOptions(window=window, softcap=softcap))
        return counter.get_total_flops()

    # Blocks of 128 queries see 4,608 keys in all without a window, 2,688 and 1,465 with these.
    assert [flops(window) / flops(1023) for window in (257, 64)] == pytest.approx(
        [2688 / 4608, 1465 / 4608]
    )


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the interpreter does the counting")
def test_triton_does_less_work_in_a_narrower_window(monkeypatch):
    products, dot = [], interpreter_builder.create_dot
    monkeypatch.setattr(interpreter_builder, "create_dot", lambda *x: products.append(1) or dot(*x))

    def tiles(window):
        products.clear()
        inputs = projections(1, 256, 1, 1, 16, torch.float32)
        with_gradients(attention_triton.attention, *inputs, AttentionOptions(window=window))
        return len(products) / 9  # Two in the forward and seven in the backward.

    # Of 8 x 8 tiles: the triangle, three diagonals, and one.
    assert [tiles(window) for window in (None, 65, 1)] == [36, 21, 8]


@pytest.mark.parametrize("changes", [{}, {"window": 21, "scale": 0.3}, {"softcap": 2.0}], ids=str)
def test_long_documents_that_are_attended_to_apart_match_the_definition(changes):
    options = AttentionOptions(starts_of([1, 70, 29], [100]), **changes)
    inputs = projections(2, 100, 4, 2, 16, torch.float32)
    assert_matches(attention.attention, oracle.attention, *inputs, options)


# In fp32, Triton's tiles have 32 rows. The pasts end before, on and after their edges.
@pytest.mark.parametrize(
    ("past", "documents", "changes"),
    [
        (64, None, {}),
        (33, None, {"scale": 0.3}),
        (129, None, {"window": 40}),
        (31, ([1, 70, 59], [130]), {}),
        (80, ([1, 70, 59], [90, 40]), {"window": 35, "softcap": 2.0}),
        (45, ([10] * 13, [45, 85]), {"dropout": 0.3, "first_key": 1000}),
    ],
    ids=str,
)
def test_queries_with_a_past_match_the_definition(kernels, past, documents, changes):
    options = AttentionOptions(documents and starts_of(*documents), seeds=random_seeds(2, 2))
    query, key, value = projections(2, 130, 2, 1, 16, torch.float32)
    arguments = query[:, past:], key, value, options._replace(**changes)
    assert_matches(kernels.attention, oracle.attention, *arguments)


@pytest.mark.parametrize("tma", [False, True])
def test_a_past_of_several_full_size_tiles_matches_the_definition(tma):
    if tma and not HAS_TMA:
        pytest.skip("this card has no TMA")
    query, key, value = projections(1, 450, 1, 1, 64, torch.bfloat16)
    function = WITH_TMA if tma else attention_triton.attention
    assert_matches(function, oracle.attention, query[:, 165:], key, value, AttentionOptions())
