"""Qwen3: Qwen2 without biases, and with an RMSNorm on each head's queries and keys."""

from dataclasses import replace
from typing import Any

from megazero.config.huggingface import HfConfig
from megazero.config.model import ModelConfig
from megazero.models.families import llama, qwen2
from megazero.models.spec import ModelSpec


def from_hf(config: HfConfig) -> ModelConfig:
    config.expect("attention_bias", False)
    return replace(qwen2.read_qwen(config.with_defaults(head_dim=128)), qk_norm=True)


def to_hf(model: ModelConfig) -> dict[str, Any]:
    return qwen2.write_qwen(model, "Qwen3ForCausalLM")


NAMES = llama.NAMES | {
    "layers.{}.attention.q_norm": ["model.layers.{}.self_attn.q_norm"],
    "layers.{}.attention.k_norm": ["model.layers.{}.self_attn.k_norm"],
}
SPEC = ModelSpec(model_type="qwen3", from_hf=from_hf, to_hf=to_hf, hf_names=NAMES)
