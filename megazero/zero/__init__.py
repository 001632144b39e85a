"""ZeRO. Stage, offload and precision are settings of the same flat buffers and the same step."""

from megazero.zero.construction import Init
from megazero.zero.gathered import GatheredParameters

__all__ = ["GatheredParameters", "Init"]
