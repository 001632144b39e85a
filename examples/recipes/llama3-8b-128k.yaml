# Extends Llama 3 8B from 8k to 128k tokens, with Llama 3.1's rotary scaling.
# Add --init-from-hf and --data-path with long documents, and a --topology such as tp2-cp4.yaml.
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
group_query_attention: true
num_query_groups: 8
vocab_size: 128256
position_embedding_type: rope
rotary_base: 500000
normalization: RMSNorm
swiglu: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
attention_dropout: 0
hidden_dropout: 0

seq_length: 131072
max_position_embeddings: 131072
use_rope_scaling: true
rope_scaling_factor: 8
reset_attention_mask: true
reset_position_ids: true

micro_batch_size: 1
global_batch_size: 32
train_tokens: 20e9
lr_warmup_fraction: 0.1

lr: 1e-5
min_lr: 1e-6
lr_decay_style: cosine
weight_decay: 0.1
adam_beta2: 0.95
bf16: true

log_interval: 1
eval_interval: 200
eval_iters: 1
