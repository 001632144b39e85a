# What `megazero plan` chooses for Llama 3 70B on 512 H100s.
tp: 4
pp: 2
sequence_parallel: true
pipeline_schedule: interleaved
num_virtual_stages_per_pipeline_rank: 5
zero_stage: 2
micro_batch_size: 1
