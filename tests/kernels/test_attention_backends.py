"""The backends that offer attention alone. On the CPU, FlashAttention is a stand-in."""

import functools
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

from megazero.kernels import attention_flash, attention_flex, documents
from megazero.kernels.selection.attention_backends import attention_backends, flash_backend
from tests.kernels import flash_stand_in, oracle
from tests.kernels.oracle import DEVICE, assert_matches, starts_of, with_gradients
from tests.kernels.test_attention import HAS_TMA, projections
from tests.kernels.workloads import workload

ON_CPU = DEVICE.type == "cpu"
BF16 = torch.bfloat16


@pytest.fixture
def stand_in():
    if not ON_CPU:
        yield
        return
    with flash_stand_in.installed():
        yield
    attention_flash.library.cache_clear()


@pytest.fixture(params=["varlen", "flash-attn-2", "flash-attn-3"])
def flash(request, stand_in):
    if request.param != "varlen" and not attention_flash.is_installed(request.param):
        pytest.skip(f"{request.param} is not installed")
    return flash_backend(request.param).implementations["attention"]


@pytest.mark.parametrize("lengths", [None, ([1, 30, 2], [16, 16, 1]), ([1] * 33, [33])], ids=str)
@pytest.mark.parametrize("most_documents", [4, 256])
def test_flash_attention_matches_the_definition(flash, lengths, most_documents, monkeypatch):
    monkeypatch.setattr(documents, "MOST_DOCUMENTS", most_documents)
    inputs = projections(2, 33, 4, 2, 16, BF16)
    assert_matches(flash, oracle.attention, *inputs, lengths and starts_of(*lengths), 0.0, None)


@pytest.mark.parametrize("name", ["varlen", "triton-tma"])
def test_it_is_recomputed_and_compiles_once_for_any_documents(stand_in, name):
    if name == "triton-tma" and not HAS_TMA:
        pytest.skip("this card has no TMA")
    load = attention_backends(workload(BF16, attention_dropout=0.0), 9)[name]
    attention = load().implementations["attention"]

    def recomputed(*arguments):
        return checkpoint(attention, *arguments, use_reentrant=False)

    compiled = torch.compile(recomputed, fullgraph=True, backend="aot_eager")
    inputs = projections(1, 20, 2, 1, 16, BF16)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([20], [3, 4, 13]):
            for function in (recomputed, compiled):
                assert_matches(function, oracle.attention, *inputs, starts_of(lengths), 0.0, None)
    torch.compiler.reset()


def test_another_librarys_dropout_is_never_taken_for_ours():
    arguments = *projections(1, 4, 1, 1, 16, BF16), starts_of([4]), 0.1, None
    for function in (
        functools.partial(attention_flash.attention, "varlen"),
        attention_flex.attention,
    ):
        with pytest.raises(ValueError, match=r"dropout.*0\.1"):
            function(*arguments)


@pytest.mark.parametrize(
    "lengths", [([5],), ([640], [128, 256, 256]), ([1, 126, 2, 400, 171], [129, 571])], ids=str
)
def test_flex_lists_the_blocks_that_testing_every_pair_would(lengths):
    starts = starts_of(*lengths)
    (batch, length), tables = starts.shape, attention_flex.block_tables(starts)
    ours = attention_flex.block_mask(starts, *tables)
    theirs = create_block_mask(ours.mask_mod, batch, None, length, length, starts.device)
    for name, table in vars(theirs).items():
        if isinstance(table, torch.Tensor):
            torch.testing.assert_close(getattr(ours, name), table, msg=name)
            assert getattr(ours, name).is_contiguous()


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_matches_the_definition(monkeypatch):
    arguments = *projections(2, 300, 4, 2, 16, BF16), starts_of([1, 299], [260, 40]), 0.0, None
    if not ON_CPU:
        assert_matches(attention_flex.attention, oracle.attention, *arguments)
        return
    # The CPU has no backward for it, and takes a minute to compile its forward.
    monkeypatch.setattr(attention_flex, "_compiled", lambda: attention_flex._attend)
    expected = with_gradients(oracle.attention, *arguments, wide=True)[0]
    oracle.assert_near(attention_flex.attention(*arguments), expected)


def test_what_is_derived_from_the_starts_is_made_once_and_dies_with_them():
    starts = starts_of([2, 1])
    stops = documents.document_stops(starts)
    assert stops.tolist() == [[2, 2, 3]]
    assert documents.document_stops(starts.detach()) is stops
    starts.zero_()
    assert documents.document_stops(starts).tolist() == [[3, 3, 3]]
    for derive in (documents.document_groups, attention_flex.block_tables):
        derive(starts)
    gone = weakref.ref(stops), weakref.ref(starts.untyped_storage())
    del starts, stops
    gc.collect()
    assert [reference() for reference in gone] == [None, None]


def test_documents_are_counted_from_the_hosts_copy():
    starts = documents.move_starts(starts_of([2, 5], [6, 1]).cpu(), torch.device("meta"))
    (group,) = documents.document_groups(starts)  # A meta tensor cannot be read.
    assert (group.tokens, group.cu_seqlens.shape, group.max_seqlen) == (slice(0, 14), (5,), 6)


@pytest.mark.skipif(not ON_CPU, reason="it needs both flash-attn packages, or their stand-in")
@pytest.mark.parametrize(
    ("capability", "dtype", "packed", "changes", "expected"),
    [
        (9, BF16, False, {}, "triton-tma flash-attn-3 flash-attn-2 cudnn"),
        (9, BF16, True, {}, "triton-tma flash-attn-3 flash-attn-2 varlen flex"),
        (10, BF16, True, {}, "triton-tma flash-attn-2 varlen flex"),
        (8, BF16, False, {}, "flash-attn-2 cudnn"),
        (9, BF16, True, {"attention_dropout": 0.1}, "triton-tma"),
        (9, BF16, True, {"head_size": 20}, "flex"),
        (9, torch.float32, True, {}, "flex"),
        (0, BF16, False, {}, ""),
    ],
)
def test_each_competes_only_where_it_can_be_right(
    stand_in, capability, dtype, packed, changes, expected
):
    shapes = workload(dtype, **{"head_size": 64, "attention_dropout": 0.0} | changes)
    offered = attention_backends(replace(shapes, document_masks=packed), capability)
    assert list(offered) == expected.split()
    assert all(list(load().implementations) == ["attention"] for load in offered.values())
