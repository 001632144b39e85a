# What `megazero plan` chooses for GPT-3 175B on 1,024 H100s.
tp: 4
pp: 16
sequence_parallel: true
pipeline_schedule: interleaved
num_virtual_stages_per_pipeline_rank: 4
zero_stage: 1
micro_batch_size: 1
