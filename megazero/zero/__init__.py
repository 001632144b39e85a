"""ZeRO. Stage, offload and precision are settings of the same flat buffers and the same step."""
