# Qwen3-30B-A3B's architecture, on 1T tokens. The schedule is a usual one, and not Qwen's own.
# Add --data-path and a tokenizer (or --mock-data), and a --topology.
num_layers: 48
hidden_size: 2048
ffn_hidden_size: 6144
num_attention_heads: 32
group_query_attention: true
num_query_groups: 4
kv_channels: 128
qk_layernorm: true
seq_length: 4096
max_position_embeddings: 32768
vocab_size: 151936
rotary_base: 1000000
norm_epsilon: 1e-6
position_embedding_type: rope
normalization: RMSNorm
swiglu: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
attention_dropout: 0
hidden_dropout: 0

num_experts: 128
moe_ffn_hidden_size: 768
moe_router_topk: 8
moe_router_load_balancing_type: global_aux_loss
moe_aux_loss_coeff: 1e-3

micro_batch_size: 1
global_batch_size: 1024
train_tokens: 1e12
lr_warmup_iters: 2000

lr: 3e-4
min_lr: 3e-5
lr_decay_style: cosine
weight_decay: 0.1
adam_beta2: 0.95
bf16: true

log_interval: 10
eval_interval: 1000
eval_iters: 10
