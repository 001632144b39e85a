"""FlashAttention, from PyTorch or from the flash-attn packages, with documents end to end.

Variable-length ("varlen") kernels take [tokens, heads, size] and the documents' boundaries, so they
need no mask. The number of documents changes with each micro-batch, which torch.compile must not
see. So each library's forward and backward are called from inside opaque launchers, and not through
its own autograd function. None of them has our dropout, and PyTorch's has no soft cap.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from megazero.kernels import attention as plain
from megazero.kernels.attention_layout import aligned, gradient_buffer, gradients
from megazero.kernels.documents import DocumentGroup, document_groups
from megazero.kernels.interface import AttentionOptions
from megazero.kernels.opaque import opaque

# What each package compiles. FlashAttention 4 also installs a `flash_attn`, which has neither.
EXTENSIONS = {"flash-attn-2": "flash_attn_2_cuda", "flash-attn-3": "flash_attn_3._C"}


Gradients = Sequence[Tensor]  # dQ, dK and dV.


class Scores(NamedTuple):
    """The options that the libraries compute, as `AttentionOptions` has them."""

    window: int | None
    scale: float | None
    softcap: float | None


class Library(Protocol):
    """Without `documents`, tensors are [batch, seq, heads, size]."""

    def forward(
        self, *inputs: Tensor, documents: DocumentGroup | None, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        """From query, key and value: the output, and each query's log-sum-exp."""

    def backward(
        self, *saved: Tensor, into: Gradients, documents: DocumentGroup | None, scores: Scores
    ) -> None:
        """From the output's gradient, the inputs and the outputs."""


def _window(window: int | None) -> dict[str, Any]:
    """They count the keys on each side of the query's own, and -1 is no limit."""
    left, right = (-1, -1) if window is None else (window - 1, 0)
    return {"window_size_left": left, "window_size_right": right}


def _lengths(documents: DocumentGroup | None) -> dict[str, Any]:
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return {name: getattr(documents, name) for name in names} if documents else {}


class _PyTorch:
    """The two operators behind torch.nn.attention.varlen, whose own arguments vary by release."""

    def _settings(self, query: Tensor, key: Tensor, documents: DocumentGroup | None) -> Any:
        lengths = _lengths(documents).values() or (None, None, query.shape[1], key.shape[1])
        return *lengths, 0.0, True  # No dropout, and causal.

    def forward(
        self, *inputs: Tensor, documents: DocumentGroup | None, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        settings = self._settings(inputs[0], inputs[1], documents)
        return torch.ops.aten._flash_attention_forward(
            *inputs, *settings, False, scale=scores.scale, **_window(scores.window)
        )[:2]

    def backward(
        self, *saved: Tensor, into: Gradients, documents: DocumentGroup | None, scores: Scores
    ) -> None:
        unused = into[0].new_empty(2, dtype=torch.uint64)  # The state of its dropout.
        settings = self._settings(saved[1], saved[2], documents)
        grads = torch.ops.aten._flash_attention_backward(
            *saved, *settings, unused, unused, scale=scores.scale, **_window(scores.window)
        )
        torch._foreach_copy_(list(into), list(grads))


class _FlashAttn2:
    """flash-attn 2.7 and later."""

    def __init__(self) -> None:
        self._module = importlib.import_module("flash_attn.flash_attn_interface")

    def _settings(
        self, query: Tensor, documents: DocumentGroup | None, scores: Scores
    ) -> dict[str, Any]:
        return {
            **_lengths(documents),
            **_window(scores.window),
            "dropout_p": 0.0,
            "softmax_scale": scores.scale or query.shape[-1] ** -0.5,
            "causal": True,
            "softcap": scores.softcap or 0.0,
            "alibi_slopes": None,
        }

    def forward(
        self, *inputs: Tensor, documents: DocumentGroup | None, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        module, settings = self._module, self._settings(inputs[0], documents, scores)
        call = module._flash_attn_varlen_forward if documents else module._flash_attn_forward
        return call(*inputs, **settings, return_softmax=False)[:2]

    def backward(
        self, *saved: Tensor, into: Gradients, documents: DocumentGroup | None, scores: Scores
    ) -> None:
        module = self._module
        call = module._flash_attn_varlen_backward if documents else module._flash_attn_backward
        call(*saved, *into, **self._settings(saved[0], documents, scores), deterministic=False)


class _FlashAttn3:
    """Through its operators, as PyTorch calls it: their arguments change less than its Python's."""

    def __init__(self) -> None:
        extension("flash-attn-3")
        self._forward, self._backward = torch.ops.flash_attn_3.fwd, torch.ops.flash_attn_3.bwd

    def _settings(self, documents: DocumentGroup | None, scores: Scores) -> dict[str, Any]:
        return {
            **_lengths(documents),
            **_window(scores.window),
            "softmax_scale": scores.scale,
            "is_causal": True,
            "softcap": scores.softcap or 0.0,
        }

    def forward(
        self, *inputs: Tensor, documents: DocumentGroup | None, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        return self._forward(*inputs, **self._settings(documents, scores), num_splits=1)[:2]

    def backward(
        self, *saved: Tensor, into: Gradients, documents: DocumentGroup | None, scores: Scores
    ) -> None:
        self._backward(*saved, *into, **self._settings(documents, scores))


def is_installed(name: str) -> bool:
    return find_spec(EXTENSIONS[name].partition(".")[0]) is not None


def extension(name: str) -> ModuleType:
    return importlib.import_module(EXTENSIONS[name])


@functools.cache
def library(name: str) -> Library:
    kinds: dict[str, Callable[[], Library]]
    kinds = {"varlen": _PyTorch, "flash-attn-2": _FlashAttn2, "flash-attn-3": _FlashAttn3}
    return kinds[name]()


def _forward_buffers(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor]:
    batch, length, heads, _ = query.shape
    shape = (batch, heads, length) if starts is None else (heads, batch * length)
    return query.new_empty(query.shape), query.new_empty(shape, dtype=torch.float32)


@opaque("flash_attention", _forward_buffers)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor | None,
    name: str,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    inputs, forward = [aligned(x) for x in (query, key, value)], library(name).forward
    scores = Scores(window, scale, softcap)
    if starts is None:
        out, log_sums = forward(*inputs, documents=None, scores=scores)
    else:
        q, k, v = (x.flatten(0, 1) for x in inputs)
        parts = [
            forward(q[own.queries], k[own.keys], v[own.keys], documents=own, scores=scores)
            for own in document_groups(starts, key.shape[1] - query.shape[1])
        ]
        out, log_sums = parts[0]
        if len(parts) > 1:
            out, log_sums = torch.cat([x for x, _ in parts]), torch.cat([x for _, x in parts], 1)
    return out.contiguous().view(query.shape), log_sums.contiguous()


@opaque("flash_attention_backward", gradient_buffer)
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    grad: Tensor,
    name: str,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    saved, packed = (
        [aligned(x) for x in (grad, query, key, value, out)],
        gradient_buffer(query, key),
    )
    backward, scores = library(name).backward, Scores(window, scale, softcap)
    if starts is None:
        backward(
            *saved, log_sums, into=gradients(packed, query, key), documents=None, scores=scores
        )
        return packed
    if past := key.shape[1] - query.shape[1]:
        packed.zero_()  # No call covers the documents that end before the first query.
    g, q, k, v, o, dq, dk, dv = (x.flatten(0, 1) for x in (*saved, *gradients(packed, query, key)))
    for group in document_groups(starts, past):
        rows, keys = group.queries, group.keys
        own = g[rows], q[rows], k[keys], v[keys], o[rows], log_sums[:, rows].contiguous()
        backward(*own, into=(dq[rows], dk[keys], dv[keys]), documents=group, scores=scores)
    return packed


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: Tensor | None,
        settings: tuple[str, int | None, float | None, float | None],
    ) -> Tensor:
        out, log_sums = _forward(query, key, value, starts, *settings)
        ctx.save_for_backward(query, key, value, starts, out, log_sums)
        ctx.settings = settings
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, starts, out, log_sums = ctx.saved_tensors
        packed = _backward(query, key, value, starts, out, log_sums, grad, *ctx.settings)
        return *gradients(packed, query, key), None, None


def attention(
    name: str, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """With the library of that name. It takes 16 bits, and heads of a multiple of 8 up to 256."""
    starts, dropout, _, window, scale, softcap, _ = plain.checked(options, key.shape[1])
    if dropout or (softcap and name == "varlen"):
        return plain.attention(query, key, value, options)
    return _Attention.apply(query, key, value, starts, (name, window, scale, softcap))
