# For GPT-3 175B on a multiple of 128 GPUs. tp4-pp16.yaml is planned as faster, and needs more memory.
tp: 8
pp: 16
sequence_parallel: true
num_layers_per_virtual_pipeline_stage: 2
zero_stage: 1
micro_batch_size: 1
