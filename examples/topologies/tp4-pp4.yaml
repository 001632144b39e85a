# What `megazero plan` chooses for Llama 3 70B on 64 H100s.
tp: 4
pp: 4
sequence_parallel: true
zero_stage: 2
micro_batch_size: 1
