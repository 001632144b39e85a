"""FlashAttention's three interfaces on the CPU, with the signatures and layouts of their sources.

As the real backward does, this one trusts the output and the log-sum-exps that it is given.
"""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType

import torch

FLASH_ATTN_3 = [
    """fwd(Tensor q, Tensor k, Tensor v, Tensor(k_new!)? k_new=None, Tensor(v_new!)? v_new=None,
    Tensor? q_v=None, Tensor(out!)? out=None, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None,
    Tensor? cu_seqlens_k_new=None, Tensor? seqused_q=None, Tensor? seqused_k=None,
    int? max_seqlen_q=None, int? max_seqlen_k=None, float? softmax_scale=None,
    bool is_causal=False, int window_size_left=-1, int window_size_right=-1, int attention_chunk=0,
    float softcap=0.0, int num_splits=0) -> (Tensor, Tensor, Tensor, Tensor)""",
    """bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse,
    Tensor(dq!)? dq=None, Tensor(dk!)? dk=None, Tensor(dv!)? dv=None, Tensor? cu_seqlens_q=None,
    Tensor? cu_seqlens_k=None, Tensor? seqused_q=None, Tensor? seqused_k=None,
    int? max_seqlen_q=None, int? max_seqlen_k=None, float? softmax_scale=None,
    bool is_causal=False, int window_size_left=-1, int window_size_right=-1,
    float softcap=0.0) -> ()""",
]


def _documents(q, k, cu_q, cu_k, max_q, max_k):
    """Each one's index into the queries, the keys and the log-sum-exps."""
    if cu_q is None:
        assert q.dim() == 4
        return [(sample, sample, sample) for sample in range(len(q))]
    for x, cu, most in ((q, cu_q, max_q), (k, cu_k, max_k)):
        assert cu.dtype == torch.int32 and cu.is_contiguous()
        assert (x.dim(), cu[0], cu[-1]) == (3, 0, len(x)) and most >= cu.diff().max()
    queries, keys = ([slice(*ends) for ends in pairwise(cu.tolist())] for cu in (cu_q, cu_k))
    return [(rows, own, (slice(None), rows)) for rows, own in zip(queries, keys, strict=True)]


def _scores(q, k, v, scale, causal, left, right, softcap):
    """And their slopes by the products, with the three as [heads, positions, size]."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    slopes = scale or q.shape[-1] ** -0.5
    scores = q @ k.mT * slopes
    if softcap > 0:
        scores, slopes = (
            softcap * (scores / softcap).tanh(),
            slopes / (scores / softcap).cosh() ** 2,
        )
    # The query at key i sees keys i - left to i + right, both included. -1 is no limit.
    past = k.shape[1] - q.shape[1]
    right, seen = 0 if causal else right, torch.ones_like(scores, dtype=torch.bool)
    seen = seen.triu(past - left) if left >= 0 else seen
    seen = seen.tril(past + right) if right >= 0 else seen
    return scores.masked_fill(~seen, -torch.inf), slopes, q, k, v


def forward(q, k, v, lengths, *settings):
    out = torch.empty_like(q)
    lse = torch.empty(q.shape[:-1]).mT.contiguous()
    for at, key_at, lse_at in _documents(q, k, *lengths):
        scores, *_, values = _scores(q[at], k[key_at], v[key_at], *settings)
        out[at], lse[lse_at] = (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1)
    return out, lse


def backward(dout, q, k, v, out, lse, grads, lengths, *settings):
    assert lse.is_contiguous() and all(x.stride(-1) == 1 for x in (dout, q, k, v, out, *grads))
    for at, key_at, lse_at in _documents(q, k, *lengths):
        scores, slopes, queries, keys, values = _scores(q[at], k[key_at], v[key_at], *settings)
        g, o = (x[at].double().transpose(0, 1) for x in (dout, out))
        weights = (scores - lse[lse_at][..., None]).exp()
        slopes = weights * (g @ values.mT - (g * o).sum(-1, keepdim=True)) * slopes
        results = slopes @ keys, slopes.mT @ queries, weights.mT @ g
        for grad, result, own in zip(grads, results, (at, key_at, key_at), strict=True):
            grad[own] = result.unflatten(0, (grad.shape[-2], -1)).sum(1).transpose(0, 1)


def _aten_forward(
    q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, *, scale=None,
    window_size_left=-1, window_size_right=-1,
):  # fmt: skip
    assert dropout_p == 0 and not return_debug_mask
    settings = scale, is_causal, window_size_left, window_size_right, 0
    return *forward(q, k, v, (cu_q, cu_k, max_q, max_k), *settings), *torch.empty(3, 0)


def _aten_backward(
    dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, *_, scale=None,
    window_size_left=-1, window_size_right=-1,
):  # fmt: skip
    grads = tuple(torch.empty_like(x) for x in (q, k, v))
    settings = scale, is_causal, window_size_left, window_size_right, 0
    backward(dout, q, k, v, out, lse, grads, (cu_q, cu_k, max_q, max_k), *settings)
    return grads


def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
    causal, window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None,
    return_softmax=False,
):  # fmt: skip
    assert dropout_p == 0
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    settings = softmax_scale, causal, window_size_left, window_size_right, softcap
    return *forward(q, k, v, lengths, *settings), None, None


def _flash_attn_forward(
    q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, return_softmax,
):  # fmt: skip
    assert dropout_p == 0
    settings = softmax_scale, causal, window_size_left, window_size_right, softcap
    return *forward(q, k, v, [None] * 4, *settings), None, None


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
    max_seqlen_k, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    settings = softmax_scale, causal, window_size_left, window_size_right, softcap
    backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), lengths, *settings)


def _flash_attn_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal,
    window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    settings = softmax_scale, causal, window_size_left, window_size_right, softcap
    backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), [None] * 4, *settings)


def _fwd(q, k, v, k_new, v_new, q_v, out, cu_q, cu_k, cu_new, used_q, used_k, *rest):
    max_q, max_k, *settings, _, softcap, _ = rest
    return *forward(q, k, v, (cu_q, cu_k, max_q, max_k), *settings, softcap), *torch.empty(2, 0)


def _bwd(
    dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, used_q, used_k, max_q, max_k, scale, causal,
    left=-1, right=-1, softcap=0.0,
):  # fmt: skip
    settings = scale, causal, left, right, softcap
    backward(dout, q, k, v, out, lse, (dq, dk, dv), (cu_q, cu_k, max_q, max_k), *settings)


def _module(name):
    module = ModuleType(name)
    module.__spec__, module.__file__ = ModuleSpec(name, None), __file__
    return module


@contextmanager
def installed():
    modules = {name: _module(name) for name in ("flash_attn_2_cuda", "flash_attn_3")}
    modules["flash_attn_3._C"] = _module("flash_attn_3._C")
    modules["flash_attn.flash_attn_interface"] = sys.modules[__name__]
    with (
        torch.library._scoped_library("aten", "IMPL", "CPU") as aten,
        torch.library._scoped_library("flash_attn_3", "DEF") as three,
    ):
        aten.impl("_flash_attention_forward", _aten_forward)
        aten.impl("_flash_attention_backward", _aten_backward)
        for schema, function in zip(FLASH_ATTN_3, (_fwd, _bwd), strict=True):
            three.impl(three.define(schema), function, "CPU")
        sys.modules.update(modules)
        try:
            yield
        finally:
            for name in modules:
                del sys.modules[name]
