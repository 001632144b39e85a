"""Attention across ranks: its values, and its work, memory and bytes."""

import weakref

import pytest
import torch

from megazero.config.layout import LayoutConfig
from megazero.context_parallel import all_gather, all_to_all
from megazero.context_parallel.context import ContextParallel
from megazero.data.loader import own_places
from megazero.distributed.fake import FakeTopology
from megazero.distributed.group import Group
from megazero.distributed.topology import Topology
from megazero.kernels.interface import AttentionOptions
from megazero.kernels.selection.backends import torch_kernels, triton_kernels
from tests.kernels import oracle
from tests.ranks import run_ranks
from tests.transports import use_late_transport

KINDS = {"all_gather": all_gather.attention, "a2a": all_to_all.attention}
LENGTH = 36
# Chunks have 6 or 9 tokens. Documents end on their edges and inside them, and windows cross them.
DOCUMENTS = [18, 1, 17], [4, 27, 5]
CASES = [
    (None, {}),
    (None, {"window": 1}),
    (None, {"window": 4, "softcap": 1.5}),
    (None, {"window": 23, "dropout": 0.3}),
    (DOCUMENTS, {"dropout": 0.3}),
    (DOCUMENTS, {"window": 8, "scale": 0.4}),
]


def compare_all(size):
    use_late_transport()  # A buffer that is read before it is awaited holds NaN.
    torch.manual_seed(0)
    group, attend = Topology(context=size).context, torch_kernels().attention
    own = own_places(LayoutConfig(context=size), group.rank, LENGTH)
    for (documents, changes), kv_heads in zip(CASES, (12, 4, 1, 6, 2, 3), strict=True):
        seeds, starts = oracle.random_seeds(2, 12), documents and oracle.starts_of(*documents)
        options = AttentionOptions(starts, seeds=seeds, **changes)
        *inputs, grad = (torch.randn(2, LENGTH, n, 16) for n in (12, kv_heads, kv_heads, 12))
        whole = [x.double().requires_grad_() for x in inputs]
        wanted = [out := oracle.attention(*whole, options), *torch.autograd.grad(out, whole, grad)]
        for kind, attention in KINDS.items():
            parts = [x[:, own].requires_grad_() for x in inputs]
            out = attention(ContextParallel(group, kind), attend, *parts, options)
            got = [out, *torch.autograd.grad(out, parts, grad[:, own])]
            for ours, theirs in zip(got, wanted, strict=True):
                oracle.assert_near(ours, theirs[:, own])


@pytest.mark.parametrize("size", [2, 3])
def test_both_kinds_match_the_definition(size):
    run_ranks(size, compare_all, size)


def on_meta(size, rank, kind, attend, window=None, length=4096):
    """Forward and backward of 8 heads, 4 of them for keys, of 16 channels in bf16."""
    topology = FakeTopology(LayoutConfig(context=size), rank)
    shapes = [(1, length // size, heads, 16) for heads in (8, 4, 4)]
    inputs = [torch.empty(x, dtype=torch.bfloat16, device="meta").requires_grad_() for x in shapes]
    parallel = ContextParallel(topology.context, kind)
    return KINDS[kind](parallel, attend, *inputs, AttentionOptions(window=window)), topology


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "window"), [(2, None), (8, None), (4, 64)])
def test_every_rank_scores_as_many_pairs(kind, size, window):
    def pairs(rank):
        def attend(query, key, value, options):
            places = torch.arange(key.shape[1] - query.shape[1], key.shape[1])
            counts.append(query.shape[2] * (places + 1).clamp(max=window or 4096).sum().item())
            return query * 1

        counts = []
        on_meta(size, rank, kind, attend, window)
        return sum(counts)

    work = list(map(pairs, range(size)))
    assert sum(work) == 8 * torch.arange(1, 4097).clamp(max=window or 4096).sum()
    assert max(work) < 1.05 * min(work)


@pytest.mark.parametrize(
    ("kind", "size", "window", "expected"),
    [
        # Keys and values, of 256 bytes a token: gathered twice, and their fp32 gradients returned.
        ("all_gather", 4, None, (2 + 2) * 256 * 4096 * 3 // 4),
        # A middle rank's two chunks each give and get 99 tokens.
        ("all_gather", 4, 100, (2 + 2) * 256 * 2 * 99),
        # Queries, keys, values and the result, and their gradients, less the rank's own share.
        ("a2a", 4, None, 2 * (256 + 256 + 256) * 1024 * 3 // 4),
        ("a2a", 8, 100, 2 * (256 + 2 * 256 + 256) * 512 * 7 // 8),  # Two ranks per key head.
    ],
)
def test_the_bytes_sent_follow_the_formula(kind, size, window, expected):
    out, topology = on_meta(size, 1, kind, triton_kernels().attention, window)
    out.backward(torch.empty_like(out))
    assert topology.comm_stats.bytes_sent == {"context": expected}


@pytest.mark.parametrize("backend", [torch_kernels, triton_kernels])
@pytest.mark.parametrize("window", [None, 1500])
def test_other_ranks_keys_are_not_kept_for_backward(backend, window):
    def attend(query, key, value, options):
        fetched.append(weakref.ref(key.untyped_storage()))
        return backend().attention(query, key, value, options)

    fetched = []
    out, _ = on_meta(4, 1, "all_gather", attend, window)
    assert out.requires_grad and [reference() for reference in fetched] == [None] * 8


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_heads_are_on_their_way_before_a_group_is_computed(kind, monkeypatch):
    started, start = [], Group._start

    def recording(group, operation, *rest):
        started.append(operation)
        return start(group, operation, *rest)

    def attend(query, key, value, options):
        seen.append(len(started))
        return query * 1

    seen = []
    monkeypatch.setattr(Group, "_start", recording)
    on_meta(2, 0, kind, attend)
    # Four groups of two chunks; or two groups, and the first one's result has left too.
    assert seen == ([2, 2, 3, 3, 4, 4, 4, 4] if kind == "all_gather" else [2, 3])
