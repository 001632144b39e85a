"""DeepSeek-V3: latent attention, and after some dense layers sigmoid-routed and shared experts."""

from dataclasses import replace
from typing import Any

from megazero.config.huggingface import HfConfig
from megazero.config.model import ModelConfig
from megazero.config.rope import RopeScaling
from megazero.config.values import COUNT, NON_NEGATIVE, POSITIVE, SIZE, SWITCH
from megazero.errors import UsageError
from megazero.models.families import llama, mixtral
from megazero.models.spec import ModelSpec

# transformers has no keys for these.
_LATENT_EPSILON = 1e-6
_GROUP_BEST = 2


def from_hf(config: HfConfig) -> ModelConfig:
    config.expect("attention_bias", False)
    config.expect("scoring_func", "sigmoid")
    config.expect("topk_method", "noaux_tc")
    config.expect("moe_layer_freq", 1)
    config.with_defaults(
        vocab_size=129280,
        hidden_size=7168,
        intermediate_size=18432,
        num_hidden_layers=61,
        num_attention_heads=128,
        max_position_embeddings=4096,
        q_lora_rank=1536,
        rope_interleave=True,
        norm_topk_prob=True,
    )
    model = llama.read_decoder(config)
    config.expect("num_key_value_heads", model.num_heads)
    rotated = config.read("qk_rope_head_dim", SIZE, 64)
    width, dense = (
        config.read("moe_intermediate_size", SIZE, 2048),
        config.read("first_k_dense_replace", COUNT, 3),
    )
    return replace(
        model,
        latent_attention=True,
        head_size=config.read("qk_nope_head_dim", SIZE, 128) + rotated,
        q_lora_rank=config.optional("q_lora_rank", SIZE),
        kv_lora_rank=config.read("kv_lora_rank", SIZE, 512),
        qk_pos_emb_head_dim=rotated,
        v_head_dim=config.read("v_head_dim", SIZE, 128),
        qk_norm=True,
        attention_latent_norm_epsilon=_LATENT_EPSILON,
        rotary_interleaved=config.read("rope_interleave", SWITCH, False),
        rope_scaling=_with_score_growth(config, model.rope_scaling),
        num_experts=mixtral.expert_count(config, "n_routed_experts", 256),
        expert_ffn_size=width,
        expert_pattern=tuple(layer >= dense for layer in range(model.num_layers)),
        shared_expert_size=config.read("n_shared_experts", COUNT, 1) * width or None,
        router_topk=config.read("num_experts_per_tok", SIZE, 8),
        router_score="sigmoid",
        router_normalizes=config.read("norm_topk_prob", SWITCH, False),
        router_scale=config.read("routed_scaling_factor", POSITIVE, 2.5),
        router_groups=config.read("n_group", SIZE, 8),
        router_kept_groups=config.read("topk_group", SIZE, 4),
        router_group_best=_GROUP_BEST,
        expert_bias=True,
    )


def _with_score_growth(config: HfConfig, scaling: RopeScaling | None) -> RopeScaling | None:
    rope = HfConfig(config.section("rope_scaling") or config.section("rope_parameters"))
    return scaling and replace(scaling, mscale_all_dim=rope.read("mscale_all_dim", NON_NEGATIVE, 0))


def to_hf(model: ModelConfig) -> dict[str, Any]:
    if not model.latent_attention:
        raise UsageError("--multi-latent-attention")
    written = llama.write_decoder(model, "DeepseekV3ForCausalLM") | {
        "q_lora_rank": model.q_lora_rank,
        "kv_lora_rank": model.kv_lora_rank,
        "qk_nope_head_dim": model.head_size - model.rotary_size,
        "qk_head_dim": model.head_size,
        **dict.fromkeys(("qk_rope_head_dim", "head_dim"), model.rotary_size),
        "v_head_dim": model.v_head_dim,
        "rope_interleave": model.rotary_interleaved,
        "first_k_dense_replace": min(model.expert_layers, default=model.num_layers),
    }
    if not model.num_experts:
        return written
    return written | {
        **dict.fromkeys(("n_routed_experts", "num_local_experts"), model.num_experts),
        "moe_intermediate_size": model.expert_ffn_size,
        "n_shared_experts": (model.shared_expert_size or 0) // model.expert_ffn_size,
        "num_experts_per_tok": model.router_topk,
        "norm_topk_prob": model.router_normalizes,
        "routed_scaling_factor": model.router_scale,
        "n_group": model.router_groups or 1,
        "topk_group": model.router_kept_groups or 1,
    }


_ATTENTION = {
    "q": "q_proj",
    "q_down": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "q_up": "q_b_proj",
    "kv_down": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "kv_up": "kv_b_proj",
}
_SHARED = "model.layers.{}.mlp.shared_experts"
NAMES = {
    **llama.NAMES,
    **{
        f"layers.{{}}.attention.{ours}": [f"model.layers.{{}}.self_attn.{theirs}"]
        for ours, theirs in _ATTENTION.items()
    },
    **mixtral.expert_names("mlp", "gate_proj", "up_proj", "down_proj"),
    "layers.{}.mlp.router.expert_bias": ["model.layers.{}.mlp.gate.e_score_correction_bias"],
    "layers.{}.mlp.shared.up": [f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"],
    "layers.{}.mlp.shared.down": [f"{_SHARED}.down_proj"],
}
SPEC = ModelSpec(model_type="deepseek_v3", from_hf=from_hf, to_hf=to_hf, hf_names=NAMES)
