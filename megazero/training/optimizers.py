"""From a run's optimizer flags to its update rules, and to each parameter's settings."""

from functools import partial

import torch

from megazero.config.optimization import NEWTON_SCHULZ, OptimizerConfig
from megazero.kernels.interface import Kernels
from megazero.optim.matrices import fused_matrices
from megazero.optim.muon import Muon
from megazero.optim.norm import GradientNorm
from megazero.optim.optimizer import ShardedOptimizer
from megazero.optim.rules import AdamW, Hyperparameters, MomentumSgd
from megazero.sharding.spec import MUON_GROUP, ParamSpec
from megazero.zero.state import ShardedState

_SMALLEST_NORM = 1e-7  # Muon divides a matrix by its norm.


def make_optimizer(
    config: OptimizerConfig, state: ShardedState, kernels: Kernels, norm: GradientNorm | None
) -> ShardedOptimizer:
    """Collective."""
    rule, rules = MomentumSgd(config.momentum) if config.kind == "sgd" else AdamW(kernels), {}
    if config.kind == "muon":
        matrices = partial(fused_matrices, qkv=config.muon_qkv)
        dtype = torch.float32 if config.muon_fp32 else torch.bfloat16
        rules[MUON_GROUP] = Muon(state.placement.topology, matrices, dtype)
    return ShardedOptimizer(state, rule, kernels, config.clip_norm, group_rules=rules, norm=norm)


def hyperparameters(config: OptimizerConfig, spec: ParamSpec, rate: float) -> Hyperparameters:
    shared = {"lr": rate, "weight_decay": config.weight_decay if spec.decays else 0.0}
    if spec.optimizer_group != MUON_GROUP:
        return shared | {"betas": (config.beta1, config.beta2), "eps": config.epsilon}
    return shared | {
        "momentum": config.muon_momentum,
        "nesterov": config.muon_nesterov,
        "ns_coefficients": NEWTON_SCHULZ[config.muon_coefficients],
        "ns_steps": config.muon_steps,
        "eps": _SMALLEST_NORM,
        "adjust_lr_fn": config.muon_scale,
        "extra_scale": config.muon_extra_scale,
    }
