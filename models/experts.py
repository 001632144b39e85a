"""The mixture of experts that stands in an MLP's place (Shazeer et al., 2017)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from megazero.errors import UsageError
from megazero.expert_parallel.dispatch import Dispatch
from megazero.expert_parallel.experts_function import ExpertStack, start_experts
from megazero.kernels import grouped_matmul
from megazero.models.after_step import StepContext
from megazero.models.balancing import Balancing
from megazero.models.context import BuildContext, ForwardContext
from megazero.models.mlp import MLP, activate, up_segments
from megazero.models.router import Router, Routing
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import Normal, ParamSpec, Segment
from megazero.tensor_parallel.linear import ReplicatedLinear
from megazero.tensor_parallel.regions import (
    copy_to_tensor_parallel_region,
    reduce_from_tensor_parallel_region,
)


class Experts(nn.Module):
    """The routed experts' matrices, stacked. A rank holds some, whole or a slice of each."""

    def __init__(self, build: BuildContext, count: int) -> None:
        super().__init__()
        config, parallel = build.config, build.parallel
        self._build, self._count = build, count
        self._split = split = build.expert_parallel.split
        own = build.expert_parallel.own_experts(count)

        def declare(matrix: tuple[int, int], std: float, dim: int, *parts: Segment) -> ShardedParam:
            shape, split_dim = (count, *matrix), dim if split else None
            sharded = parallel.declare(
                ParamSpec("", shape, Normal(std), split_dim, parts, own_experts=own)
            )
            # Ranks with the same tokens and whole experts compute the same gradient.
            sharded.contributes = split or parallel.sequence_parallel or build.tp_rank == 0
            return sharded

        hidden, inner = config.hidden_size, config.expert_ffn_size
        segments = up_segments(config, inner)
        self._stack = ExpertStack(
            declare((len(segments) * inner, hidden), config.init_std, 1, *segments),
            declare((hidden, inner), config.residual_init_std, 2),
            partial(activate, build.kernels, config.activation),
        )
        self.up, self.down = self._stack.up.param, self._stack.down.param

    def start(self, x: Tensor, routing: Routing, context: ForwardContext) -> Callable[[], Tensor]:
        """The tokens travel until the result is called for."""
        build, weights = self._build, routing.weights
        dispatch = context.once(self, partial(self._dispatch, routing.choices))
        if not self._split:
            return start_experts(self._stack, dispatch, x, weights)
        x, weights = (copy_to_tensor_parallel_region(build, own) for own in (x, weights))
        finish = start_experts(self._stack, dispatch, x, weights)
        return lambda: reduce_from_tensor_parallel_region(build, finish())

    def _dispatch(self, choices: Tensor) -> Dispatch:
        build = self._build
        choices = build.parallel.gather(choices) if self._split else choices
        fused = grouped_matmul.is_fused(self.down.shape, self.down)
        return Dispatch(choices, self._count, build.expert_parallel, needs_sizes=not fused)


class MixtureOfExperts(nn.Module):
    """[this rank's tokens, hidden] -> the same, by the flags of --num-experts."""

    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__()
        config = build.config
        if not config.num_experts:
            raise UsageError("a MixtureOfExperts needs --num-experts")
        self._bias_rate = 0.0 if config.lora_rank else config.expert_bias_rate
        self.router = Router(build)
        self.experts = Experts(build, config.num_experts)
        width, gated = config.shared_expert_size, config.shared_expert_gate
        self.shared = MLP(build, width=width, bias=False) if width else None
        self.shared_gate = ReplicatedLinear(build, config.hidden_size, 1) if gated else None
        self.balancing = Balancing(build, layer)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if torch.compiler.is_compiling():  # Its shapes follow the data.
            return torch.compiler.disable(self._forward)(x, context)
        return self._forward(x, context)

    def _forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        routing = self.router.route(x, context)
        routed = self.experts.start(x, routing, context)
        if context.training:
            self.balancing(routing, context)
        if self.shared is None:
            return routed()
        shared = self.shared(x, context)
        if self.shared_gate is not None:
            shared = shared * self.shared_gate(x).sigmoid()
        return routed() + shared

    def after_step(self, step: StepContext) -> None:
        if step.updated and (bias := self.router.expert_bias) is not None:
            counts = self.balancing.counts[0]  # In whole numbers, so that the sign is exact.
            bias.add_((counts.sum() - len(counts) * counts).sign(), alpha=self._bias_rate)
        self.balancing.end_step(step.updated)
