"""Gemma 2: norms before and after each branch, windowed layers between full ones, and soft caps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megazero.config.huggingface import HfConfig, layer_types, read_windows
from megazero.config.model import ModelConfig
from megazero.config.values import POSITIVE
from megazero.models.families import llama
from megazero.models.spec import ModelSpec

_GATE = "hidden_activation"


def read_gemma(config: HfConfig, period: int, rope: Mapping[str, Any] | None = None) -> ModelConfig:
    """Unless layer_types says otherwise, the last layer of each `period` has full attention."""
    config.expect("attention_bias", False)
    config.expect("use_bidirectional_attention", False)
    config.with_defaults(
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        pad_token_id=0,
        sliding_window=4096,
    )
    model = llama.read_decoder(config, gate_key=_GATE, rope=rope)
    return replace(
        model,
        **read_windows(config, [(n + 1) % period > 0 for n in range(model.num_layers)]),
        zero_centered_gain=True,
        post_norms=True,
        scale_embeddings=True,
        attention_scale=config.read("query_pre_attn_scalar", POSITIVE, 256) ** -0.5,
        logit_softcap=config.optional("final_logit_softcapping", POSITIVE),
    )


def write_gemma(model: ModelConfig, architecture: str) -> dict[str, Any]:
    llama.require_whole_heads(model)
    scale = model.attention_scale
    written = llama.write_decoder(model, architecture, gate_key=_GATE) | {
        "layer_types": layer_types(model),
        "query_pre_attn_scalar": round(scale**-2) if scale else model.head_size,
        "final_logit_softcapping": model.logit_softcap,
    }
    return written | ({"sliding_window": model.window} if model.window else {})


def from_hf(config: HfConfig) -> ModelConfig:
    config.with_defaults(
        vocab_size=256000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    softcap = config.optional("attn_logit_softcapping", POSITIVE)
    return replace(read_gemma(config, period=2), attention_softcap=softcap)


def to_hf(model: ModelConfig) -> dict[str, Any]:
    softcap = {"attn_logit_softcapping": model.attention_softcap}
    return write_gemma(model, "Gemma2ForCausalLM") | softcap


NAMES = llama.NAMES | {
    "layers.{}.post_attention_norm": ["model.layers.{}.post_attention_layernorm"],
    "layers.{}.mlp_norm": ["model.layers.{}.pre_feedforward_layernorm"],
    "layers.{}.post_mlp_norm": ["model.layers.{}.post_feedforward_layernorm"],
}
SPEC = ModelSpec(model_type="gemma2", from_hf=from_hf, to_hf=to_hf, hf_names=NAMES)
