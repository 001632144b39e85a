"""Logging and experiment tracking: the console, JSON Lines, TensorBoard, W&B and the profiler.

The last rank's `Reporter` hands each step to a list of sinks. The trackers use Megatron-LM's metric
names where it has one, and `utilization` is model FLOPs utilisation (MFU). A sink that fails is
dropped, and training goes on. docs/monitoring.md lists the keys.
"""
