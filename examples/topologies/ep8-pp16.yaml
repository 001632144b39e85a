# What `megazero plan` chooses for DeepSeek-V3 on 2,048 H100s.
ep: 8
pp: 16
pipeline_schedule: interleaved
num_virtual_stages_per_pipeline_rank: 2
recompute_granularity: full
zero_stage: 1
micro_batch_size: 1
