import functools

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

from megazero.diagnostics.meta_gpu import MetaGpu
from megazero.errors import UsageError
from megazero.kernels import attention, attention_tiles, attention_triton
from megazero.kernels.attention_programs import assignment
from megazero.kernels.interface import AttentionOptions
from megazero.kernels.launch import launch, program
from tests.kernels import oracle
from tests.kernels.oracle import DEVICE, assert_matches, normal, random_seeds, starts_of

WITH_TMA = functools.partial(attention_triton.attention, tma=True)
HAS_TMA = DEVICE.type == "cpu" or (torch.version.cuda and torch.cuda.get_device_capability()[0] > 8)


def projections(batch, length, heads, kv_heads, size, dtype):
    """Views of one sequence-first projection, as a model has them."""
    fused = normal(length, batch, heads + 2 * kv_heads, size, dtype=dtype).transpose(0, 1)
    return fused.split([heads, kv_heads, kv_heads], dim=2)


@pytest.mark.parametrize(("length", "size"), [(1, 8), (67, 24), (35, 256)])
def test_causal_attention_matches_its_definition(kernels, dtype, length, size):
    inputs = projections(2, length, 2, 1, size, dtype)
    assert_matches(kernels.attention, oracle.attention, *inputs, AttentionOptions())


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_packed_documents_match_the_definition(kernels, dtype, dropout):
    starts = starts_of([1, 70, 2], [32, 32, 9])
    inputs = projections(2, 73, 4, 2, 16, dtype)
    seeds = random_seeds(2, 4)
    assert_matches(
        kernels.attention, oracle.attention, *inputs, AttentionOptions(starts, dropout, seeds)
    )


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("documents", [None, [5, 390, 22]])
def test_walks_of_several_full_size_tiles_match_the_definition(kernels, size, documents):
    inputs = projections(1, 417, 1, 1, size, torch.bfloat16)
    starts = documents and starts_of(documents)
    options = AttentionOptions(starts, 0.1, random_seeds(1, 1))
    assert_matches(kernels.attention, oracle.attention, *inputs, options)


@pytest.mark.skipif(not HAS_TMA, reason="this card has no TMA")
@pytest.mark.parametrize(
    ("shape", "documents", "dropout"),
    [
        ((2, 67, 2, 1, 24), None, 0.0),
        ((1, 200, 1, 1, 128), None, 0.0),
        ((1, 230, 1, 1, 128), [5, 203, 22], 0.1),
        ((1, 35, 1, 1, 256), [34, 1], 0.0),
    ],
    ids=str,
)
def test_tiles_loaded_by_tma_match_the_definition(shape, documents, dropout):
    inputs, seeds = projections(*shape, torch.bfloat16), random_seeds(shape[0], shape[2])
    options = AttentionOptions(documents and starts_of(documents), dropout, seeds)
    assert_matches(WITH_TMA, oracle.attention, *inputs, options)


@pytest.mark.skipif(not HAS_TMA, reason="this card has no TMA")
def test_tma_takes_views_that_are_not_aligned():
    inputs = normal(3, 1, 9, 2, 17, dtype=torch.float16)[..., 1:]
    assert_matches(WITH_TMA, oracle.attention, *inputs, AttentionOptions())


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(attention, "LONGEST_WHOLE_MASK", 16)
    monkeypatch.setattr(attention, "MASK_ROWS", 16)


@pytest.mark.parametrize(("dropout", "as_on_a_gpu"), [(0.0, False), (0.0, True), (0.3, False)])
def test_pytorchs_blocks_of_packed_documents_match_the_definition(
    short_blocks, monkeypatch, dropout, as_on_a_gpu
):
    if as_on_a_gpu:
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    options = AttentionOptions(starts_of([1, 36, 2], [16, 16, 7]), dropout, random_seeds(2, 4))
    inputs = projections(2, 39, 4, 2, 16, torch.float32)
    assert_matches(attention.attention, oracle.attention, *inputs, options)


def test_pytorchs_blocks_compile_inside_recomputation(short_blocks):
    compiled = torch.compile(
        lambda *x: checkpoint(attention.attention, *x, use_reentrant=False),
        fullgraph=True,
        backend="aot_eager",
    )
    inputs = projections(1, 20, 2, 1, 16, torch.float32)
    assert_matches(compiled, oracle.attention, *inputs, AttentionOptions(starts_of([7, 13])))
    torch.compiler.reset()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_packed_documents_take_memory_linear_in_the_sequence(kernels, dropout):
    def peak_bytes(length):
        with MetaGpu() as gpu, torch.device("meta"):
            inputs = [torch.empty(1, length, n, 16).bfloat16().requires_grad_() for n in (2, 1, 1)]
            starts, seeds = (torch.empty(1, n, dtype=torch.int32) for n in (length, 2))
            kernels.attention(*inputs, AttentionOptions(starts, dropout, seeds)).sum().backward()
        return gpu.peak

    assert peak_bytes(8192) <= 2.1 * peak_bytes(4096)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a card runs its own tiles")
@pytest.mark.parametrize("chip", ["small", "amd"])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_tiles_of_other_chips_give_the_same_result(monkeypatch, chip, size):
    monkeypatch.setattr(attention_tiles, "chip_of", lambda device: chip)
    inputs = projections(1, 150, 1, 1, size, torch.float16)
    options = AttentionOptions(starts_of([3, 140, 7]))
    assert_matches(attention_triton.attention, oracle.attention, *inputs, options)


@pytest.mark.parametrize("enough_programs", [1, 12])
def test_a_group_may_be_summed_in_one_program_or_several(monkeypatch, enough_programs):
    monkeypatch.setattr(attention_triton, "ENOUGH_PROGRAMS", enough_programs)
    monkeypatch.setattr(attention_triton, "_plan", attention_triton._plan.__wrapped__)  # Uncached.
    inputs = projections(2, 20, 12, 2, 16, torch.float32)
    options = AttentionOptions(None, 0.2, random_seeds(2, 12))
    assert_matches(attention_triton.attention, oracle.attention, *inputs, options)


@pytest.mark.parametrize("kv_heads", [1, 4])
def test_the_three_gradients_are_slices_of_one_buffer(kv_heads):
    inputs = projections(2, 5, 4, kv_heads, 16, torch.float32)
    _, *grads = oracle.with_gradients(attention_triton.attention, *inputs, AttentionOptions())
    packed = grads[0]._base
    assert packed.shape == (2, 5, 4 + 2 * kv_heads, 16) and packed.is_contiguous()
    for grad, part in zip(grads, packed.split([4, kv_heads, kv_heads], dim=2), strict=True):
        assert grad.is_set_to(part)


@triton.jit
def _record_assignment(out, blocks):
    lane, block = assignment(blocks)
    tl.store(out + 2 * program(), lane)
    tl.store(out + 2 * program() + 1, block)


@pytest.mark.parametrize("sections", [[range(3)], [range(8), range(8, 19)]])
def test_each_block_has_one_program_and_a_sections_long_walks_go_first(sections):
    expected = [[lane, block] for lanes in sections for block in range(3) for lane in lanes]
    out = torch.zeros(len(expected), 2, dtype=torch.int64, device=DEVICE)
    launch(_record_assignment, DEVICE, len(expected), out, 3)
    assert out.tolist() == expected


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_a_document_does_not_see_the_one_before_it(kernels, dropout):
    inputs = projections(1, 50, 2, 2, 16, torch.float32)
    options = AttentionOptions(starts_of([21, 29]), dropout, random_seeds(1, 2))
    before = kernels.attention(*inputs, options)
    for x in inputs:
        x[:, :21] = 100 * normal(1, 21, 2, 16)
    assert torch.equal(kernels.attention(*inputs, options)[:, 21:], before[:, 21:])


def test_keys_of_far_documents_are_never_read():
    query, key, value = projections(1, 96, 1, 1, 16, torch.float32)
    key[:, :32] = value[:, :32] = query[:, :32] = torch.nan
    arguments = query, key, value, AttentionOptions(starts_of([32, 64]))
    for result in oracle.with_gradients(attention_triton.attention, *arguments):
        assert result[:, 32:].isfinite().all()


def test_large_scores_do_not_overflow(kernels):
    query, key, value = projections(1, 40, 1, 1, 16, torch.float16)
    arguments = 200 * query, 200 * key, value, AttentionOptions(None, 0.1, random_seeds(1, 1))
    expected = oracle.with_gradients(oracle.attention, *arguments, wide=True)[0]
    oracle.assert_near(kernels.attention(*arguments), expected)


def test_a_head_drops_the_same_weights_wherever_it_lies(kernels):
    inputs, seeds = projections(2, 40, 2, 2, 16, torch.float32), random_seeds(2, 2)
    whole = kernels.attention(*inputs, AttentionOptions(None, 0.5, seeds))
    options = AttentionOptions(None, 0.5, seeds[1:, 1:])
    part = kernels.attention(*(x[1:, :33, 1:] for x in inputs), options)
    oracle.assert_near(part, whole[1:, :33, 1:])


def test_preferring_cudnn_changes_no_result():
    inputs = projections(1, 64, 4, 2, 64, torch.bfloat16)
    assert_matches(attention.cudnn_attention, oracle.attention, *inputs, AttentionOptions())


def test_a_head_beyond_the_largest_is_refused():
    inputs = projections(1, 4, 1, 1, 264, torch.float32)
    with pytest.raises(UsageError, match="up to 256, not 264"):
        attention_triton.attention(*inputs, AttentionOptions())
