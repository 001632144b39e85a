# One node of 8 GPUs, for Llama 3 8B at 128k tokens.
tensor_model_parallel_size: 2
context_parallel_size: 4
sequence_parallel: true
zero_stage: 2
recompute_granularity: full
recompute_method: block
recompute_num_layers: 16
