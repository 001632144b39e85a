"""Which experts a token uses, and with what weights. All of it is in fp32."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megazero.config.model import ModelConfig
from megazero.kernels.matmul import accumulate_wgrad, matmul
from megazero.models.context import BuildContext, ForwardContext
from megazero.tensor_parallel.linear import ReplicatedLinear

TINY = 1e-20  # Keeps a sum of scores that have all underflowed from being zero.


class Routing(NamedTuple):
    """For this rank's tokens."""

    logits: Tensor  # [tokens, experts]
    scores: Tensor | None  # The same, without the bias. None if no softmax over all was needed.
    choices: Tensor  # int64 [tokens, k]
    weights: Tensor  # [tokens, k]


def _best(scores: Tensor, count: int) -> Tensor:
    """A tie goes to the lower number. `topk` makes no such promise for tensors of all sizes."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()


class TopK(nn.Module):
    """Scores [tokens, experts] -> choices [tokens, k]. A module, so that `verify` can watch it."""

    def __init__(self, config: ModelConfig, *, by_groups: bool) -> None:
        super().__init__()
        self.config, self.by_groups = config, by_groups

    def forward(self, scores: Tensor, context: ForwardContext) -> Tensor:
        config = self.config
        if self.by_groups:
            assert config.router_group_best and config.router_kept_groups
            grouped = scores.view(len(scores), config.router_groups or 1, -1)
            totals = grouped.topk(config.router_group_best).values.sum(-1)
            kept = _best(totals, config.router_kept_groups)
            dropped = torch.ones_like(totals, dtype=torch.bool).scatter_(1, kept, False)
            scores = grouped.masked_fill(dropped[..., None], -math.inf).flatten(1)
        return _best(scores, config.router_topk)


class Router(ReplicatedLinear):
    def __init__(self, build: BuildContext) -> None:
        config = self.config = build.config
        assert config.num_experts is not None
        super().__init__(build, config.hidden_size, config.num_experts)
        self.top_k = TopK(config, by_groups=bool(config.router_groups))
        # In 16 bits, a bias near 1 would not move by its rate.
        bias = torch.zeros(config.num_experts, dtype=torch.float32)
        self.expert_bias = nn.Buffer(bias) if config.expert_bias else None

    def route(self, x: Tensor, context: ForwardContext) -> Routing:
        config, logits = self.config, self(x)
        scores = None
        if config.router_score == "sigmoid":
            scores = logits.sigmoid()
        elif config.router_score == "sqrtsoftplus":  # The root of 0 has no gradient.
            scores = F.softplus(logits).clamp(min=torch.finfo(torch.float32).tiny).sqrt()
        elif not config.router_normalizes:
            scores = logits.softmax(-1)
        ranked = (logits if scores is None else scores).detach()
        choices = context.once(self, lambda: self._choose(ranked, context))
        if scores is None:
            weights = logits.gather(1, choices).softmax(-1)
        else:
            weights = scores.gather(1, choices)
            if config.router_normalizes:
                weights = weights / (weights.sum(-1, keepdim=True) + TINY)
        if config.router_scale != 1:
            weights = weights * config.router_scale
        return Routing(logits, scores, choices, weights)

    def _choose(self, scores: Tensor, context: ForwardContext) -> Tensor:
        bias = self.expert_bias
        choices = self.top_k(scores if bias is None else scores + bias, context)
        if (padding := context.padding) is None:
            return choices
        # Padding is all alike, and would fill the memory of the ranks with its experts.
        in_turn = torch.arange(choices.numel(), device=choices.device) % scores.shape[1]
        return torch.where(padding[:, None], in_turn.view_as(choices), choices)

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, seeds: Tensor | None
    ) -> Tensor:
        if x.dtype != torch.float32 and not x.is_cpu:  # The same products, on tensor cores.
            return torch.mm(x, weight.T, torch.float32)
        return matmul(x.float(), weight.float().T)

    def matmul_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, biased: bool, seeds: Tensor | None
    ) -> Tensor:
        accumulate_wgrad(self.sharded_params[0], grad.T, x.float())
        return matmul(grad, weight.float()).to(x.dtype)
