"""Mixtral: a Mistral whose every MLP is a mixture of experts. The later mixtures build on it."""

from dataclasses import replace
from typing import Any

from megazero.config.huggingface import HfConfig, read_windows
from megazero.config.model import ModelConfig
from megazero.config.values import SIZE
from megazero.errors import UsageError
from megazero.models.families import llama
from megazero.models.spec import ModelSpec


def expert_count(config: HfConfig, key: str, default: int) -> int:
    """transformers 5 takes, and writes, Mixtral's key for every family's."""
    return config.optional("num_local_experts", SIZE) or config.read(key, SIZE, default)


def expert_names(theirs: str, gate: str, up: str, down: str) -> dict[str, list[str]]:
    """`theirs` is the mixture's name in a block. The second {} is the expert's number."""
    mixture = f"model.layers.{{}}.{theirs}"
    return {
        "layers.{}.mlp.router": [f"{mixture}.gate"],
        "layers.{}.mlp.experts.up": [f"{mixture}.experts.{{}}.{x}.weight" for x in (gate, up)],
        "layers.{}.mlp.experts.down": [f"{mixture}.experts.{{}}.{down}.weight"],
    }


def require_experts(model: ModelConfig) -> None:
    if not model.num_experts:
        raise UsageError("--num-experts")


def from_hf(config: HfConfig) -> ModelConfig:
    config.with_defaults(
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
    )
    if config.get("router_jitter_noise"):
        config.notices.append("router_jitter_noise is left out: routing has no randomness")
    model = llama.read_decoder(config)
    return replace(
        model,
        **read_windows(config, [True] * model.num_layers),
        num_experts=expert_count(config, "num_experts", 8),
        expert_ffn_size=model.ffn_hidden_size,
        router_topk=config.read("num_experts_per_tok", SIZE, 2),
    )


def to_hf(model: ModelConfig) -> dict[str, Any]:
    require_experts(model)
    return llama.write_decoder(model, "MixtralForCausalLM") | {
        "sliding_window": model.window,
        "intermediate_size": model.expert_ffn_size,
        "num_local_experts": model.num_experts,
        "num_experts_per_tok": model.router_topk,
    }


NAMES = llama.NAMES | expert_names("block_sparse_moe", "w1", "w3", "w2")
SPEC = ModelSpec(model_type="mixtral", from_hf=from_hf, to_hf=to_hf, hf_names=NAMES)
