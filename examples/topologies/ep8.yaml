# What `megazero plan` chooses for Qwen3-30B-A3B on 32 H100s.
ep: 8
zero_stage: 1
micro_batch_size: 1
