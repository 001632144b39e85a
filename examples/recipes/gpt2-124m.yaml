# GPT-2's 124M architecture, on 10B tokens.
# Add --data-path and a tokenizer (or --mock-data), and a --topology.
num_layers: 12
hidden_size: 768
num_attention_heads: 12
seq_length: 1024
vocab_size: 50257
init_method_std: 0.02
attention_dropout: 0
hidden_dropout: 0

micro_batch_size: 16
global_batch_size: 512
train_tokens: 10e9
lr_warmup_iters: 700

lr: 6e-4
min_lr: 6e-5
lr_decay_style: cosine
weight_decay: 0.1
adam_beta2: 0.95
bf16: true

log_interval: 10
eval_interval: 1000
eval_iters: 10
