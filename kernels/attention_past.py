"""Causal attention of the last tokens to all, without a mask. Tensors are [batch, heads, ...].

`scaled_dot_product_attention` aligns its causal mask with the first key. Its `causal_lower_right`
would build the mask on a CPU, and compute every score.
"""

from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

_aten = torch.ops.aten


def can_attend_to_past(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not query.is_cuda:
        return True
    aligned = query.shape[-1] % 8 == 0
    return aligned and can_use_flash_attention(SDPAParams(query, key, value, None, 0, False, True))


def attend_to_past(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    if query.is_cpu:
        return _InTwoParts.apply(query, key, value, scale)
    # This operator itself aligns the mask with the last key, as FlashAttention does.
    return _aten._scaled_dot_product_flash_attention(query, key, value, 0, True, scale=scale)[0]


class _InTwoParts(torch.autograd.Function):
    """The past, which needs no mask, and the queries' own square. Their log-sum-exps join them."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        (earlier, earlier_sums), (own, own_sums) = (
            _aten._scaled_dot_product_flash_attention_for_cpu(query, k, v, 0, causal, scale=scale)
            for k, v, causal in _parts(query, key, value)
        )
        log_sums = torch.logaddexp(earlier_sums, own_sums)
        share = (earlier_sums - log_sums).exp_().unsqueeze(-1)
        out = own.to(share.dtype).lerp_(earlier.to(share.dtype), share).to(query.dtype)
        ctx.save_for_backward(query, key, value, out, log_sums)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, log_sums = ctx.saved_tensors
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        parts = (
            backward(grad, query, k, v, out, log_sums, 0, causal, scale=ctx.scale)
            for k, v, causal in _parts(query, key, value)
        )
        queries, keys, values = zip(*parts, strict=True)
        return queries[0].add_(queries[1]), torch.cat(keys, 2), torch.cat(values, 2), None


def _parts(query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor, bool]]:
    sizes = [key.shape[2] - query.shape[2], query.shape[2]]
    return list(zip(key.split(sizes, 2), value.split(sizes, 2), (False, True), strict=True))
