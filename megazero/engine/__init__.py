"""Joins a model to ZeRO, the pipeline and the optimizer."""
