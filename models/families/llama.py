"""Llama: rotary positions, RMSNorm and a gated MLP. The later families build on its keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megazero.config.huggingface import HfConfig, read_padding_token, read_rope, write_rope
from megazero.config.model import Activation, ModelConfig
from megazero.config.values import POSITIVE, PROBABILITY, SIZE, SWITCH
from megazero.errors import UsageError
from megazero.models.spec import ModelSpec

_GATES: dict[str, Activation] = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_pytorch_tanh": "geglu_tanh",
    "gelu_new": "geglu_tanh",
    "gelu": "geglu",
    "quick_gelu": "quick_geglu",
}


def read_decoder(
    config: HfConfig, *, gate_key: str = "hidden_act", rope: Mapping[str, Any] | None = None
) -> ModelConfig:
    """A Llama without biases. `rope` stands in for the config's rotary parameters."""
    hidden = config.read("hidden_size", SIZE, 4096)
    heads = config.read("num_attention_heads", SIZE, 32)
    vocab_size = config.read("vocab_size", SIZE, 32000)
    max_positions = config.read("max_position_embeddings", SIZE, 2048)
    if rope is None:
        rope = config.section("rope_scaling") or config.section("rope_parameters")
    base, scaling = read_rope(config, rope, 10000.0, max_positions)
    return ModelConfig(
        num_layers=config.read("num_hidden_layers", SIZE, 32),
        hidden_size=hidden,
        ffn_hidden_size=config.read("intermediate_size", SIZE, 11008),
        num_heads=heads,
        num_kv_heads=config.read("num_key_value_heads", SIZE, heads),
        head_size=config.read("head_dim", SIZE, hidden // heads),
        max_positions=max_positions,
        vocab_size=vocab_size,
        positions="rope",
        rotary_base=base,
        rope_scaling=scaling,
        norm="rmsnorm",
        norm_epsilon=config.read("rms_norm_eps", POSITIVE, 1e-6),
        activation=_GATES[config.expect(gate_key, *_GATES)],
        linear_bias=False,
        qkv_bias=False,
        tied_embeddings=config.read("tie_word_embeddings", SWITCH, False),
        attention_dropout=config.read("attention_dropout", PROBABILITY, 0.0),
        hidden_dropout=0.0,
        init_std=config.read("initializer_range", POSITIVE, 0.02),
        padding_token=read_padding_token(config, vocab_size),
    )


def write_decoder(
    model: ModelConfig, architecture: str, *, gate_key: str = "hidden_act"
) -> dict[str, Any]:
    gates = (name for name, ours in _GATES.items() if ours == model.activation)
    return write_rope(model) | {
        "architectures": [architecture],
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.ffn_hidden_size,
        "num_attention_heads": model.num_heads,
        "num_key_value_heads": model.num_kv_heads,
        "head_dim": model.head_size,
        "max_position_embeddings": model.max_positions,
        "vocab_size": model.vocab_size,
        "rms_norm_eps": model.norm_epsilon,
        gate_key: next(gates, "silu"),
        "tie_word_embeddings": model.tied_embeddings,
        "attention_dropout": model.attention_dropout,
        "initializer_range": model.init_std,
        "pad_token_id": model.padding_token,
    }


def require_whole_heads(model: ModelConfig) -> None:
    """Some of transformers' classes insist on it, whatever head_dim says."""
    if model.hidden_size % model.num_heads:
        raise UsageError("a --hidden-size that the heads do not divide")


def from_hf(config: HfConfig) -> ModelConfig:
    biases = config.read("attention_bias", SWITCH, False)
    if biases != config.read("mlp_bias", SWITCH, False):
        raise UsageError(
            "config.json has attention_bias and mlp_bias that differ, which megazero does not "
            "compute; it supports both or neither"
        )
    return replace(read_decoder(config), linear_bias=biases, qkv_bias=biases)


def to_hf(model: ModelConfig) -> dict[str, Any]:
    require_whole_heads(model)
    biases = dict.fromkeys(("attention_bias", "mlp_bias"), model.linear_bias)
    return write_decoder(model, "LlamaForCausalLM") | biases


NAMES = {
    "embedding": ["model.embed_tokens"],
    "layers.{}.attention_norm": ["model.layers.{}.input_layernorm"],
    "layers.{}.attention.qkv": [f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"],
    "layers.{}.attention.out": ["model.layers.{}.self_attn.o_proj"],
    "layers.{}.mlp_norm": ["model.layers.{}.post_attention_layernorm"],
    "layers.{}.mlp.up": ["model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"],
    "layers.{}.mlp.down": ["model.layers.{}.mlp.down_proj"],
    "final_norm": ["model.norm"],
    "output": ["lm_head"],
}
SPEC = ModelSpec(model_type="llama", from_hf=from_hf, to_hf=to_hf, hf_names=NAMES)
