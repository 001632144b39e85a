"""Tensor, pipeline and ZeRO data parallelism with the same result in every layout."""

__version__ = "0.1.0"
