"""The routed experts as one node of the graph, which orders its all-to-alls beside its matmuls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megazero.expert_parallel.dispatch import Arrival, Dispatch, Wave
from megazero.kernels.grouped_matmul import grouped_matmul, write_grouped_wgrad
from megazero.sharding.parameter import ShardedParam


@dataclass(frozen=True)
class ExpertStack:
    """A rank's experts."""

    up: ShardedParam  # [experts, inner or gate and inner, hidden]
    down: ShardedParam  # [experts, hidden, inner]
    activation: Callable[[Tensor], Tensor]


class _Factors(NamedTuple):
    """Of one wave's weight gradient."""

    wave: Wave
    grad: Tensor
    x: Tensor


def start_experts(
    stack: ExpertStack, dispatch: Dispatch, x: Tensor, weights: Tensor
) -> Callable[[], Tensor]:
    """Send x off, and give the call that finishes: for each token, the sum of weight * expert(x).

    x is [tokens, hidden], and `weights` are fp32 [tokens, k].
    """
    arrivals = dispatch.send_tokens(x.detach())
    parameters = stack.up.param, stack.down.param
    return partial(_Experts.apply, x, weights, *parameters, stack, dispatch, arrivals)


class _Experts(torch.autograd.Function):
    """It keeps neither the activation nor the experts' results, which are k times the tokens.

    Backward computes the first again. And a weight's gradient is <grad, activation @ down.T>, which
    equals <grad @ down, activation>, of which backward has both factors.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        up: Tensor,
        down: Tensor,
        stack: ExpertStack,
        dispatch: Dispatch,
        arrivals: list[Arrival],
    ) -> Tensor:
        results, inners, inputs = dispatch.returns(), [], []
        for wave in dispatch.waves:
            rows = arrivals.pop(0).take()
            inners.append(grouped_matmul(rows, up[wave.experts].mT, wave.groups))
            inputs += [rows] if up.requires_grad and not dispatch.stays else []
            del rows
            hidden = stack.activation(inners[-1])
            results.add(wave, grouped_matmul(hidden, down[wave.experts].mT, wave.groups))
            del hidden
        if up.requires_grad and dispatch.stays:  # Rows that did not travel are cheap to copy again.
            inputs = [x]
        ctx.save_for_backward(weights, up, down, *inners, *inputs)
        ctx.stack, ctx.dispatch = stack, dispatch
        return results.summed(weights.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stack, dispatch = ctx.stack, ctx.dispatch
        weights, up, down, *kept = (saved.detach() for saved in ctx.saved_tensors)
        inners, inputs = kept[: len(dispatch.waves)], kept[len(dispatch.waves) :]
        factors, grads = dispatch.send_choices(weights), dispatch.send_tokens(grad)
        grad_x, grad_weights = dispatch.returns(), dispatch.returns()
        of_down, grad_inners = [], []
        for wave, inner in zip(dispatch.waves, inners, strict=True):
            factor, grad_rows = factors.pop(0).take(), grads.pop(0).take()
            grad_hidden = grouped_matmul(grad_rows, down[wave.experts], wave.groups)
            with torch.enable_grad():
                activated = stack.activation(inner.requires_grad_())
            hidden = activated.detach()
            grad_weights.add(wave, (grad_hidden * hidden).sum(1, True, dtype=torch.float32))
            grad_inners += torch.autograd.grad(activated, inner, grad_hidden.mul_(factor))
            of_down.append(_Factors(wave, grad_rows, hidden.mul_(factor)))
            del grad_rows, grad_hidden, activated, hidden
            grad_x.add(wave, grouped_matmul(grad_inners[-1], up[wave.experts], wave.groups))
        # The weights' gradients hide the way back.
        stack.down.write(partial(_write, of_down))
        del of_down
        if inputs and dispatch.stays:
            inputs = [arrival.take() for arrival in dispatch.send_tokens(inputs[0])]
        stack.up.write(partial(_write, list(map(_Factors, dispatch.waves, grad_inners, inputs))))
        return grad_x.summed(), grad_weights.by_choice(), None, None, None, None, None


def _write(factors: Sequence[_Factors], target: Tensor, written: bool) -> None:
    for wave, grad, x in factors:
        write_grouped_wgrad(grad, x, wave.groups, target[wave.experts], written)
