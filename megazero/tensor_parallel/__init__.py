"""Tensor and sequence parallelism. Activations are [tokens, width], with samples end to end."""
