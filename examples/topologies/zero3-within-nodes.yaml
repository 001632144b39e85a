# For nodes of 8 GPUs on a slow network: gather parameters inside a node, replicate across nodes.
zero_stage: 3
zero_shard_size: 8
