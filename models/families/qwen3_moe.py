"""Qwen3-MoE: a Qwen3 with experts in some or all of its layers."""

from dataclasses import replace
from typing import Any

from megazero.config.huggingface import HfConfig
from megazero.config.model import ModelConfig
from megazero.config.values import COUNT, SIZE, SWITCH, several
from megazero.models.families import llama, mixtral, qwen3
from megazero.models.spec import ModelSpec


def from_hf(config: HfConfig) -> ModelConfig:
    config.expect("attention_bias", False)
    config.with_defaults(
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=24,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        sliding_window=4096,
    )
    model = llama.read_decoder(config)
    dense = config.read("mlp_only_layers", several(COUNT)) if config.get("mlp_only_layers") else ()
    step = config.read("decoder_sparse_step", SIZE, 1)
    windowed = config.read("use_sliding_window", SWITCH, False)
    return replace(
        model,
        qk_norm=True,
        window=config.optional("sliding_window", SIZE) if windowed else None,
        num_experts=mixtral.expert_count(config, "num_experts", 128),
        expert_ffn_size=config.read("moe_intermediate_size", SIZE, 768),
        expert_pattern=tuple(
            n not in dense and (n + 1) % step == 0 for n in range(model.num_layers)
        ),
        router_topk=config.read("num_experts_per_tok", SIZE, 8),
        router_normalizes=config.read("norm_topk_prob", SWITCH, False),
    )


def to_hf(model: ModelConfig) -> dict[str, Any]:
    mixtral.require_experts(model)
    return llama.write_decoder(model, "Qwen3MoeForCausalLM") | {
        "use_sliding_window": model.window is not None,
        "sliding_window": model.window,
        **dict.fromkeys(("num_experts", "num_local_experts"), model.num_experts),
        "moe_intermediate_size": model.expert_ffn_size,
        "num_experts_per_tok": model.router_topk,
        "norm_topk_prob": model.router_normalizes,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [n for n in range(model.num_layers) if not model.has_experts(n)],
    }


NAMES = qwen3.NAMES | mixtral.expert_names("mlp", "gate_proj", "up_proj", "down_proj")
SPEC = ModelSpec(model_type="qwen3_moe", from_hf=from_hf, to_hf=to_hf, hf_names=NAMES)
