"""The backends that offer attention alone. On the CPU, FlashAttention is a stand-in."""

import functools
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

from megazero.kernels import attention, attention_flash, attention_flex, documents
from megazero.kernels.interface import AttentionOptions
from megazero.kernels.selection.attention_backends import attention_backends, flash_backend
from tests.kernels import flash_stand_in, oracle
from tests.kernels.oracle import DEVICE, assert_matches, starts_of, with_gradients
from tests.kernels.test_attention import HAS_TMA, projections
from tests.kernels.workloads import workload

ON_CPU = DEVICE.type == "cpu"
BF16 = torch.bfloat16
ALTERNATING = {"num_layers": 2, "window_pattern": (True, False)}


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
    assert_matches(
        flash, oracle.attention, *inputs, AttentionOptions(lengths and starts_of(*lengths))
    )


@pytest.mark.parametrize("lengths", [None, ([1, 30, 2], [16, 16, 1])], ids=str)
@pytest.mark.parametrize(
    ("window", "scale", "softcap"),
    [(1, None, None), (7, 0.4, None), (None, 0.4, 1.5), (7, None, 1.5)],
)
def test_flash_attention_takes_a_window_a_scale_and_a_cap(flash, lengths, window, scale, softcap):
    options = AttentionOptions(lengths and starts_of(*lengths), 0.0, None, window, scale, softcap)
    assert_matches(flash, oracle.attention, *projections(2, 33, 4, 2, 16, BF16), options)


@pytest.mark.parametrize("name", ["varlen", "triton-tma"])
def test_it_is_recomputed_and_compiles_once_for_any_documents(stand_in, name):
    if name == "triton-tma" and not HAS_TMA:
        pytest.skip("this card has no TMA")
    load = attention_backends(workload(BF16, attention_dropout=0.0), 9)[name]
    attend = load().implementations["attention"]

    def recomputed(*arguments):
        return checkpoint(attend, *arguments, use_reentrant=False)

    compiled = torch.compile(recomputed, fullgraph=True, backend="aot_eager")
    inputs = projections(1, 20, 2, 1, 16, BF16)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([20], [3, 4, 13]):
            options = AttentionOptions(starts_of(lengths), window=6, scale=0.3)
            for function in (recomputed, compiled):
                assert_matches(function, oracle.attention, *inputs, options)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("varlen", {"dropout": 0.1}),
        ("varlen", {"softcap": 2.0}),
        ("flash-attn-2", {"dropout": 0.1, "window": 3}),
        ("flex", {"dropout": 0.1, "window": 3}),
        ("flex", {"scale": 0.1, "window": 9}),
        ("cudnn", {"window": 3}),
    ],
    ids=str,
)
def test_what_a_backend_cannot_compute_goes_to_pytorch(name, changes):
    others = {"flex": attention_flex.attention, "cudnn": attention.cudnn_attention}
    function = others.get(name, functools.partial(attention_flash.attention, name))
    options = AttentionOptions(seeds=oracle.random_seeds(1, 2), **changes)
    arguments = *projections(1, 9, 2, 1, 16, BF16), options
    assert torch.equal(function(*arguments), attention.attention(*arguments))


@pytest.mark.parametrize(
    "lengths", [([5],), ([640], [128, 256, 256]), ([1, 126, 2, 400, 171], [129, 571])], ids=str
)
@pytest.mark.parametrize("window", [None, 1, 129, 300])
@pytest.mark.parametrize("share", [0, 0.4, 0.7])
def test_flex_lists_the_blocks_that_testing_every_pair_would(lengths, window, share):
    def visible(sample, head, query, key):
        query = query + past
        return (starts[sample, query] <= key) & (key <= query) & (query - key < (window or length))

    starts = starts_of(*lengths)
    batch, length = starts.shape
    past = int(share * length)
    ours = attention_flex.block_mask(attention_flex.mask_tables(starts, starts, window, past), past)
    theirs = create_block_mask(visible, batch, None, length - past, length, starts.device)
    for name, table in vars(theirs).items():
        if isinstance(table, torch.Tensor):
            torch.testing.assert_close(getattr(ours, name), table, msg=name)
            assert getattr(ours, name).is_contiguous()


def test_flex_visits_fewer_blocks_in_a_narrower_window():
    def blocks(window):
        query = torch.empty(1, 4096, 1, 16, device=DEVICE)
        _, by_queries, _, by_keys, _ = attention_flex.mask_tables(query, None, window)
        return [by_queries.sum().item(), by_keys.sum().item()]

    assert [blocks(window) for window in (None, 1024, 128)] == [[528] * 2, [252] * 2, [63] * 2]


def test_flex_tables_from_an_evaluation_can_be_saved_for_a_backward():
    with torch.inference_mode():
        tables = attention_flex.mask_tables(torch.empty(3, 7, 1, 16, device=DEVICE), None, 2)
    assert not any(table.is_inference() for table in tables)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("packed", "changes"),
    [
        (True, {}),
        (True, {"window": 131, "scale": 0.4, "softcap": 1.5}),
        (False, {"window": 1}),
        (False, {"softcap": 1.5}),
    ],
    ids=str,
)
def test_flex_matches_the_definition(monkeypatch, packed, changes):
    options = AttentionOptions(starts_of([1, 299], [260, 40]) if packed else None, **changes)
    arguments = *projections(2, 300, 4, 2, 16, BF16), options
    if not ON_CPU:
        assert_matches(attention_flex.attention, oracle.attention, *arguments)
    else:
        # The CPU has no backward for it, and takes a minute to compile its forward.
        monkeypatch.setattr(attention_flex, "_compiled", lambda: attention_flex._attend)
        expected = with_gradients(oracle.attention, *arguments, wide=True)[0]
        oracle.assert_near(attention_flex.attention(*arguments), expected)
    torch.compiler.reset()


PASTS = [
    (AttentionOptions(), 37),
    (AttentionOptions(window=9, scale=0.3), 8),
    (AttentionOptions(starts_of([3, 2, 30, 1, 14], [50])), 20),
    (AttentionOptions(starts_of([20, 1, 1, 1, 1, 1, 25], [5, 44, 1]), window=12), 20),
]


@pytest.mark.parametrize(("options", "past"), PASTS)
def test_flash_attention_with_a_past_matches_the_definition(flash, options, past, monkeypatch):
    monkeypatch.setattr(documents, "MOST_DOCUMENTS", 4)
    query, key, value = projections(2, 50, 4, 2, 16, BF16)
    assert_matches(flash, oracle.attention, query[:, past:], key, value, options)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("options", "past"), PASTS[1:])
def test_flex_with_a_past_matches_the_definition(monkeypatch, options, past):
    query, key, value = projections(2, 50, 4, 2, 16, BF16)
    arguments = query[:, past:], key, value, options
    if not ON_CPU:
        assert_matches(attention_flex.attention, oracle.attention, *arguments)
    else:
        monkeypatch.setattr(attention_flex, "_compiled", lambda: attention_flex._attend)
        expected = with_gradients(oracle.attention, *arguments, wide=True)[0]
        oracle.assert_near(attention_flex.attention(*arguments), expected)
    torch.compiler.reset()


def test_what_is_derived_from_the_starts_is_made_once_and_dies_with_them():
    starts = starts_of([2, 1])
    stops = documents.document_stops(starts)
    assert stops.tolist() == [[2, 2, 3]]
    assert documents.document_stops(starts.detach()) is stops
    starts.zero_()
    assert documents.document_stops(starts).tolist() == [[3, 3, 3]]
    for derive in (documents.document_groups, attention_flex.block_tables):
        derive(starts)
    windowed = documents.window_starts(starts, 2)
    assert (windowed.tolist(), documents.window_starts(starts, 1).tolist()) == (
        [[0, 0, 1]],
        [[0, 1, 2]],
    )
    assert documents.window_starts(starts, 2) is windowed
    gone = weakref.ref(stops), weakref.ref(windowed), weakref.ref(starts.untyped_storage())
    del starts, stops, windowed
    gc.collect()
    assert [reference() for reference in gone] == [None, None, None]


def test_documents_are_counted_from_the_hosts_copy():
    starts = documents.move_starts(starts_of([2, 5], [6, 1]).cpu(), torch.device("meta"))
    (group,) = documents.document_groups(starts)  # A meta tensor cannot be read.
    assert (group.keys, group.cu_seqlens_k.shape, group.max_seqlen_k) == (slice(0, 14), (5,), 6)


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
        (8, BF16, False, {"window": 5}, "flash-attn-2 varlen flex"),
        (8, BF16, False, {"window": 19}, "flash-attn-2 cudnn"),
        (8, BF16, False, {"window": 5, **ALTERNATING}, "flash-attn-2 varlen flex cudnn"),
        (8, BF16, False, {"attention_softcap": 50.0}, "flash-attn-2 flex"),
        (8, BF16, True, {"attention_softcap": 50.0}, "flash-attn-2 flex"),
        (8, BF16, False, {"attention_scale": 0.1}, "flash-attn-2 cudnn"),
    ],
)
def test_each_competes_only_where_it_can_be_right(
    stand_in, capability, dtype, packed, changes, expected
):
    shapes = workload(dtype, **{"head_size": 64, "attention_dropout": 0.0} | changes)
    offered = attention_backends(replace(shapes, document_masks=packed), capability)
    assert list(offered) == expected.split()
    assert all(list(load().implementations) == ["attention"] for load in offered.values())
