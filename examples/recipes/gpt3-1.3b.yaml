# GPT-3's 1.3B size, with dense attention, on 300B tokens.
# Add --data-path and a tokenizer (or --mock-data), and a --topology.
num_layers: 24
hidden_size: 2048
num_attention_heads: 16
seq_length: 2048
vocab_size: 50257
init_method_std: 0.013
attention_dropout: 0
hidden_dropout: 0

micro_batch_size: 4
global_batch_size: 512
train_tokens: 300e9
lr_warmup_tokens: 375e6
lr_decay_tokens: 260e9

lr: 2e-4
min_lr: 2e-5
lr_decay_style: cosine
weight_decay: 0.1
adam_beta2: 0.95
bf16: true

log_interval: 10
eval_interval: 1000
eval_iters: 10
