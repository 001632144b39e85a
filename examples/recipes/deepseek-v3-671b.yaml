# DeepSeek-V3's architecture, on 14.8T tokens, without its multi-token prediction. The balancing and
# the peak rate are its report's, and the schedule is a usual one.
# Add --data-path and a tokenizer (or --mock-data), and a --topology.
num_layers: 61
hidden_size: 7168
ffn_hidden_size: 18432
num_attention_heads: 128
seq_length: 4096
vocab_size: 129280
norm_epsilon: 1e-6
position_embedding_type: rope
normalization: RMSNorm
swiglu: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
attention_dropout: 0
hidden_dropout: 0
init_method_std: 0.006

multi_latent_attention: true
q_lora_rank: 1536
kv_lora_rank: 512
qk_head_dim: 128
qk_pos_emb_head_dim: 64
v_head_dim: 128
qk_layernorm: true

num_experts: 256
moe_layer_freq: "[0]*3+[1]*58"
moe_ffn_hidden_size: 2048
moe_shared_expert_intermediate_size: 2048
moe_router_topk: 8
moe_router_score_function: sigmoid
moe_router_num_groups: 8
moe_router_group_topk: 4
moe_router_topk_scaling_factor: 2.5
moe_router_enable_expert_bias: true
moe_router_load_balancing_type: seq_aux_loss
moe_aux_loss_coeff: 1e-4

micro_batch_size: 1
global_batch_size: 16384
train_tokens: 14.8e12
lr_warmup_iters: 2000

lr: 2.2e-4
min_lr: 2.2e-5
lr_decay_style: cosine
weight_decay: 0.1
adam_beta2: 0.95
bf16: true

log_interval: 10
eval_interval: 1000
eval_iters: 10
