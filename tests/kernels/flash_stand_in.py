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
    bool is_causal=False, int num_splits=0) -> (Tensor, Tensor, Tensor, Tensor)""",
    """bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse,
    Tensor(dq!)? dq=None, Tensor(dk!)? dk=None, Tensor(dv!)? dv=None, Tensor? cu_seqlens_q=None,
    Tensor? cu_seqlens_k=None, Tensor? seqused_q=None, Tensor? seqused_k=None,
    int? max_seqlen_q=None, int? max_seqlen_k=None, float? softmax_scale=None,
    bool is_causal=False) -> ()""",
]


def _documents(q, cu_q, cu_k, max_q, max_k):
    """Each one's index into the inputs, and into the log-sum-exps."""
    if cu_q is None:
        assert q.dim() == 4
        return [(sample, sample) for sample in range(len(q))]
    assert cu_q.dtype == torch.int32 and cu_q.is_contiguous() and torch.equal(cu_q, cu_k)
    assert (q.dim(), cu_q[0], cu_q[-1]) == (3, 0, len(q)) and max_q == max_k >= cu_q.diff().max()
    return [(slice(*ends), (slice(None), slice(*ends))) for ends in pairwise(cu_q.tolist())]


def _scores(q, k, v, scale, causal):
    """With the three as [heads, positions, size]."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * scale
    return scores + torch.full_like(scores, -torch.inf if causal else 0).triu(1), q, k, v


def forward(q, k, v, lengths, scale, causal):
    out = torch.empty_like(q)
    lse = torch.empty(q.shape[:-1]).mT.contiguous()
    for at, lse_at in _documents(q, *lengths):
        scores, _, _, values = _scores(q[at], k[at], v[at], scale or q.shape[-1] ** -0.5, causal)
        out[at], lse[lse_at] = (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1)
    return out, lse


def backward(dout, q, k, v, out, lse, grads, lengths, scale, causal):
    assert lse.is_contiguous() and all(x.stride(-1) == 1 for x in (dout, q, k, v, out, *grads))
    scale = scale or q.shape[-1] ** -0.5
    for at, lse_at in _documents(q, *lengths):
        scores, queries, keys, values = _scores(q[at], k[at], v[at], scale, causal)
        g, o = (x[at].double().transpose(0, 1) for x in (dout, out))
        weights = (scores - lse[lse_at][..., None]).exp()
        slopes = weights * (g @ values.mT - (g * o).sum(-1, keepdim=True)) * scale
        results = slopes @ keys, slopes.mT @ queries, weights.mT @ g
        for grad, result in zip(grads, results, strict=True):
            grad[at] = result.unflatten(0, (grad.shape[-2], -1)).sum(1).transpose(0, 1)


def _aten_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, return_debug_mask):
    assert dropout_p == 0 and not return_debug_mask
    return *forward(q, k, v, (cu_q, cu_k, max_q, max_k), None, is_causal), *torch.empty(3, 0)


def _aten_backward(dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, *_):
    grads = tuple(torch.empty_like(x) for x in (q, k, v))
    backward(dout, q, k, v, out, lse, grads, (cu_q, cu_k, max_q, max_k), None, is_causal)
    return grads


def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
    causal, window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None,
    return_softmax=False,
):  # fmt: skip
    assert (dropout_p, window_size_left, window_size_right, softcap) == (0, -1, -1, 0)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return *forward(q, k, v, lengths, softmax_scale, causal), None, None


def _flash_attn_forward(
    q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, return_softmax,
):  # fmt: skip
    assert (dropout_p, window_size_left, window_size_right, softcap) == (0, -1, -1, 0)
    return *forward(q, k, v, [None] * 4, softmax_scale, causal), None, None


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
    max_seqlen_k, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), lengths, softmax_scale, causal)


def _flash_attn_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal,
    window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), [None] * 4, softmax_scale, causal)


def _fwd(q, k, v, k_new, v_new, q_v, out, cu_q, cu_k, cu_new, used_q, used_k, *rest):
    max_q, max_k, scale, causal, _ = rest
    return *forward(q, k, v, (cu_q, cu_k, max_q, max_k), scale, causal), *torch.empty(2, 0)


def _bwd(dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, used_q, used_k, max_q, max_k, *rest):
    backward(dout, q, k, v, out, lse, (dq, dk, dv), (cu_q, cu_k, max_q, max_k), *rest)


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
