# For GPT-3 175B on a multiple of 128 GPUs, with tensor parallelism inside each node.
tp: 8
pp: 16
sequence_parallel: true
num_layers_per_virtual_pipeline_stage: 2
zero_stage: 1
micro_batch_size: 1
