# For Llama 3 70B on a multiple of 32 GPUs. The tp4 files are planned as faster, and need more memory.
tp: 8
pp: 4
sequence_parallel: true
pipeline_schedule: interleaved
num_virtual_stages_per_pipeline_rank: 4
zero_stage: 1
micro_batch_size: 1
