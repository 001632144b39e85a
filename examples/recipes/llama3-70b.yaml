# Llama 3's 70B architecture, on 15T tokens.
# Add --data-path and a tokenizer (or --mock-data), and a --topology.
num_layers: 80
hidden_size: 8192
ffn_hidden_size: 28672
num_attention_heads: 64
group_query_attention: true
num_query_groups: 8
seq_length: 8192
vocab_size: 128256
position_embedding_type: rope
rotary_base: 500000
normalization: RMSNorm
swiglu: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
init_method_std: 0.008
attention_dropout: 0
hidden_dropout: 0

micro_batch_size: 1
global_batch_size: 1024
train_tokens: 15e12
lr_warmup_iters: 2000

lr: 1.5e-4
min_lr: 1.5e-5
lr_decay_style: cosine
weight_decay: 0.1
adam_beta2: 0.95
bf16: true

log_interval: 10
eval_interval: 1000
eval_iters: 10
