# Qwen3's 0.6B architecture, on 1T tokens. The schedule is a usual one, and not Qwen's own.
# Add --data-path and a tokenizer (or --mock-data), and a --topology.
num_layers: 28
hidden_size: 1024
ffn_hidden_size: 3072
num_attention_heads: 16
group_query_attention: true
num_query_groups: 8
kv_channels: 128
qk_layernorm: true
seq_length: 4096
max_position_embeddings: 32768
vocab_size: 151936
position_embedding_type: rope
rotary_base: 1000000
normalization: RMSNorm
norm_epsilon: 1e-6
swiglu: true
disable_bias_linear: true
attention_dropout: 0
hidden_dropout: 0

micro_batch_size: 1
global_batch_size: 1024
train_tokens: 1e12
lr_warmup_iters: 2000

lr: 1e-3
min_lr: 1e-4
lr_decay_style: cosine
weight_decay: 0.1
adam_beta2: 0.95
bf16: true

log_interval: 10
eval_interval: 1000
eval_iters: 10
