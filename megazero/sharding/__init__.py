"""Which part of a parameter a rank holds, and values that do not depend on the answer.

A ParamSpec describes the logical tensor: whole and unpadded, as in a one-rank run. A rank's share
of it is a list of boxes, as in torch.distributed.checkpoint. Initial weights and dropout masks are
counter-based: hashes of coordinates, in place of Megatron's per-rank generators.
"""
