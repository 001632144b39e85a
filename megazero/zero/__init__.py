"""ZeRO. Stage, offload and precision are settings of the same flat buffers and the same step."""

from megazero.zero.dynamic.construction import Init
from megazero.zero.dynamic.gathered import GatheredParameters

__all__ = ["GatheredParameters", "Init"]
