"""Large linears and embeddings write their weight's gradient straight into the flat buffer.

This is Megatron's gradient accumulation fusion, for a caller's modules. Autograd would allocate
each gradient for us to copy, and for a tied embedding three: the head's, the table's and their sum.
The matmuls and sums are those of autograd. Where a hook or a caller wants to see the gradient, it
goes through autograd as usual.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from megazero.sharding.parameter import ShardedParam
from megazero.zero.saved import save_by_reference

_WORTH_FUSING = 2**18  # Elements. A smaller gradient is copied faster than Python can avoid it.

# Opens a weight's `main_grad`, or gives None if this backward is not its engine's. It is told
# whether the caller has just read the weight's values.
Opener = Callable[[Tensor, bool], ShardedParam | None]


def fuse_wgrad(module: nn.Module, opener: Opener) -> None:
    """Does nothing to a module of another kind, or whose forward somebody has replaced."""
    if type(module) not in (nn.Linear, nn.Embedding) or "forward" in vars(module):
        return
    weight = module._parameters.get("weight")
    if weight is None or not weight.requires_grad:
        return
    # In 16 bits autograd rounds the gradient, and holds a tied one in half the memory.
    if weight.dtype == torch.float32 and weight.numel() >= _WORTH_FUSING:
        vars(module)["forward"] = MethodType(_fused_forward(type(module).forward, opener), module)


@functools.cache
def _fused_forward(original: Callable[..., Tensor], opener: Opener) -> Callable[..., Tensor]:
    """A plain function under the original's name, so that pickle and TorchScript find that."""
    fused: Callable[..., Tensor | None] = _embedding
    if original is nn.Linear.forward:
        fused = _linear

    @functools.wraps(original)
    def forward(self: nn.Module, input: Tensor) -> Tensor:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        output = fused(self, input, opener) if not traced and _is_plain(self, input) else None
        return original(self, input) if output is None else output

    return forward


def _is_plain(module: nn.Module, x: Tensor) -> bool:
    weight = module._parameters.get("weight")  # A parametrization takes it away.
    return (
        torch.is_grad_enabled()
        and type(weight) is nn.Parameter
        and weight.requires_grad
        and type(x) is Tensor
        and x.layout == torch.strided
        and not x.is_nested
        and x.numel() > 0
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )


def _open(weight: Tensor, opener: Opener, *, has_read: bool) -> ShardedParam | None:
    unseen = (
        not torch.is_grad_enabled()  # create_graph.
        and torch.autograd._is_checkpoint_valid()  # Not autograd.grad, nor backward(inputs=...).
        and not weight._backward_hooks
        and len(weight._post_accumulate_grad_hooks or ()) == 1  # The engine's own.
    )
    return opener(weight, has_read) if unseen else None


def _linear(module: nn.Linear, x: Tensor, opener: Opener) -> Tensor | None:
    if x.dim() < 2 or not x.is_contiguous() or torch.is_autocast_enabled(x.device.type):
        return None
    # Recomputation stops at its last saved tensor. A Function saves too late to spare its matmul.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is not None and getattr(hooks[0], "__module__", None) != save_by_reference.__module__:
        return None
    # The shape is restored outside: a view that a Function returns cannot be changed in place.
    rows = _Linear.apply(x.flatten(0, -2), module.weight, module.bias, opener)
    return rows if x.dim() == 2 else torch.ops.aten._unsafe_view(rows, (*x.shape[:-1], -1))


class _Linear(torch.autograd.Function):
    """[tokens, in] -> [tokens, out]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, opener: Opener) -> Tensor:
        ctx.set_materialize_grads(False)
        # At stage 3, backward all-gathers what is saved.
        ctx.save_for_backward(x, weight if x.requires_grad else None)
        ctx.weight, ctx.opener = weight, opener
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        x_grad = None if weight is None else grad @ weight
        del weight  # Its memory may become the gradient's.
        bias_grad = grad.sum(0) if ctx.needs_input_grad[2] else None
        if (sharded := _open(ctx.weight, ctx.opener, has_read=x_grad is not None)) is None:
            return x_grad, grad.T @ x, bias_grad, None

        def add(target: Tensor, written: bool) -> None:
            if written:
                target.add_(grad.T @ x)
            else:
                torch.mm(grad.T, x, out=target)

        sharded.write(add)
        return x_grad, None, bias_grad, None


def _embedding(module: nn.Embedding, ids: Tensor, opener: Opener) -> Tensor | None:
    unusual = module.max_norm is not None or module.scale_grad_by_freq or module.sparse
    if unusual or ids.numel() >= len(module.weight):
        return None
    rows = _Embedding.apply(ids.flatten(), module.weight, module.padding_idx, opener)
    return torch.ops.aten._unsafe_view(rows, (*ids.shape, -1))


class _Embedding(torch.autograd.Function):
    """[tokens] -> [tokens, width]."""

    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, opener: Opener
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids)
        ctx.weight, ctx.opener, ctx.size = weight, opener, len(weight)
        ctx.padding = -1 if padding is None else padding % len(weight)
        return F.embedding(ids, weight, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (ids,) = ctx.saved_tensors
        sum_by_id = torch.ops.aten.embedding_dense_backward
        if (sharded := _open(ctx.weight, ctx.opener, has_read=False)) is None:
            return None, sum_by_id(grad, ids, ctx.size, ctx.padding, False), None, None
        # An id's sum goes to its first place among the sorted ids, and its other places get zeros.
        # So a GPU's atomic adds give the same bits in any order, and the host reads nothing.
        rows = ids.sort().values
        sums = sum_by_id(grad, torch.searchsorted(rows, ids.contiguous()), len(ids), -1, False)
        sharded.add_rows(rows, sums.masked_fill_((rows == ctx.padding)[:, None], 0))
        return None, None, None, None
