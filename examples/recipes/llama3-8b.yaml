# Llama 3's 8B architecture, on 15T tokens.
# Add --data-path and a tokenizer (or --mock-data), and a --topology.
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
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
init_method_std: 0.0134
attention_dropout: 0
hidden_dropout: 0

micro_batch_size: 1
global_batch_size: 512
train_tokens: 15e12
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
