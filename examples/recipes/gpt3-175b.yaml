# GPT-3's 175B size, with dense attention, on 300B tokens.
# Add --data-path and a tokenizer (or --mock-data), and a --topology.
num_layers: 96
hidden_size: 12288
num_attention_heads: 96
seq_length: 2048
vocab_size: 50257
init_method_std: 0.006
attention_dropout: 0
hidden_dropout: 0

micro_batch_size: 1
global_batch_size: 1536
rampup_batch_size: [16, 16, 5859375]
train_tokens: 300e9
lr_warmup_tokens: 375e6
lr_decay_tokens: 260e9

lr: 6e-5
min_lr: 6e-6
lr_decay_style: cosine
weight_decay: 0.1
adam_beta2: 0.95
bf16: true

log_interval: 10
eval_interval: 1000
eval_iters: 10
