"""Process groups over a grid of ranks: a device mesh, as in Megatron-LM's N-D parallelism.

Narayanan et al. 2021, "Efficient Large-Scale Language Model Training on GPU Clusters Using
Megatron-LM". The ranks form a [pipeline, data, tensor] array, in the order that `--order` gives;
a `Group` is a line of it along one axis, or along several that are flattened. Over N ranks,
all-gather takes [n] to [N * n], reduce-scatter takes [N * n] to [n], and all-to-all sends each
rank its rows of [rows, ...].

Only this package calls torch.distributed, or knows a global rank.
"""
