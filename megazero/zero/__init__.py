"""ZeRO, also known as FSDP: N ranks shard optimizer state (1), gradients (2) and weights (3).

Rajbhandari et al. 2020, "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models".
A unit's parameters lie in one flat [P] buffer, of which a rank owns [P / N]. An all-gather gives
the [P] weights for forward and backward, and a reduce-scatter sums the [P] fp32 gradient into the
shards. With HSDP, replicas of a shard group then all-reduce their [P / N]. Stage, offload and
precision are settings of the same buffers and the same step.
"""

from megazero.zero.dynamic.construction import Init
from megazero.zero.dynamic.gathered import GatheredParameters

__all__ = ["GatheredParameters", "Init"]
