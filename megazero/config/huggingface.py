"""GPT-2 and Llama models as Hugging Face describes them in config.json."""

from collections.abc import Mapping
from typing import Any

from megazero.config.model import ModelConfig, RopeScaling
from megazero.config.values import POSITIVE, PROBABILITY, SIZE, SWITCH, Kind, listing
from megazero.errors import UsageError

_GELUS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "gelu_python": "gelu",
}


def model_from_hf(config_json: Mapping[str, Any]) -> ModelConfig:
    """The architecture. An absent key has transformers' default."""
    kind = config_json.get("model_type")
    if kind not in ("gpt2", "llama"):
        raise UsageError(f"config.json has model_type {kind!r}; only gpt2 and llama can be loaded")
    _expect(config_json, "quantization_config", None)
    return _gpt2(config_json) if kind == "gpt2" else _llama(config_json)


def _read(config: Mapping[str, Any], key: str, kind: Kind, default: object = None) -> Any:
    try:
        return kind.read(default if config.get(key) is None else config[key])
    except ValueError as error:
        raise UsageError(f"config.json: {key} {error}") from None


def _expect(config: Mapping[str, Any], key: str, *supported: object) -> Any:
    """The key's value, which defaults to the first of the `supported` ones."""
    value = supported[0] if config.get(key) is None else config[key]
    if value not in supported:
        raise UsageError(
            f"config.json has {key} = {value!r}, which megazero does not compute; "
            f"it supports {listing(map(repr, supported), 'or')}"
        )
    return value


def _gpt2(config: Mapping[str, Any]) -> ModelConfig:
    _expect(config, "scale_attn_weights", True)
    _expect(config, "scale_attn_by_inverse_layer_idx", False)
    _expect(config, "add_cross_attention", False)
    _expect(config, "pruned_heads", {})
    hidden, heads = _read(config, "n_embd", SIZE, 768), _read(config, "n_head", SIZE, 12)
    if hidden % heads:
        raise UsageError(f"config.json: n_embd {hidden} is not divisible by n_head {heads}")
    exact = _GELUS[_expect(config, "activation_function", *_GELUS)] == "gelu"
    return ModelConfig(
        num_layers=_read(config, "n_layer", SIZE, 12),
        hidden_size=hidden,
        ffn_hidden_size=_read(config, "n_inner", SIZE, 4 * hidden),
        num_heads=heads,
        num_kv_heads=heads,
        head_size=hidden // heads,
        max_positions=_read(config, "n_positions", SIZE, 1024),
        vocab_size=_read(config, "vocab_size", SIZE, 50257),
        norm_epsilon=_read(config, "layer_norm_epsilon", POSITIVE, 1e-5),
        activation="gelu" if exact else "gelu_tanh",
        tied_embeddings=_read(config, "tie_word_embeddings", SWITCH, True),
        attention_dropout=_read(config, "attn_pdrop", PROBABILITY, 0.1),
        hidden_dropout=_read(config, "resid_pdrop", PROBABILITY, 0.1),
        init_std=_read(config, "initializer_range", POSITIVE, 0.02),
    )


def _llama(config: Mapping[str, Any]) -> ModelConfig:
    _expect(config, "hidden_act", "silu", "swish")
    biases = _read(config, "attention_bias", SWITCH, False)
    if biases != _read(config, "mlp_bias", SWITCH, False):
        raise UsageError(
            "config.json has attention_bias and mlp_bias that differ, which megazero does not "
            "compute; it supports both or neither"
        )
    # Transformers 5 keeps the base beside the scaling; version 4 keeps it at the top.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, Mapping):
        raise UsageError(f"config.json: the rotary parameters must be a mapping, not {rope!r}")
    rope = {**config, "rope_type": rope.get("type"), **rope}
    _expect(rope, "partial_rotary_factor", 1.0)
    hidden = _read(config, "hidden_size", SIZE, 4096)
    heads = _read(config, "num_attention_heads", SIZE, 32)
    max_positions = _read(config, "max_position_embeddings", SIZE, 2048)
    scaling = None
    if _expect(rope, "rope_type", "default", "llama3") == "llama3":
        scaling = RopeScaling(
            factor=_read(rope, "factor", POSITIVE),
            low_frequency_factor=_read(rope, "low_freq_factor", POSITIVE),
            high_frequency_factor=_read(rope, "high_freq_factor", POSITIVE),
            original_length=_read(rope, "original_max_position_embeddings", SIZE, max_positions),
        )
    return ModelConfig(
        num_layers=_read(config, "num_hidden_layers", SIZE, 32),
        hidden_size=hidden,
        ffn_hidden_size=_read(config, "intermediate_size", SIZE, 11008),
        num_heads=heads,
        num_kv_heads=_read(config, "num_key_value_heads", SIZE, heads),
        head_size=_read(config, "head_dim", SIZE, hidden // heads),
        max_positions=max_positions,
        vocab_size=_read(config, "vocab_size", SIZE, 32000),
        positions="rope",
        rotary_base=_read(rope, "rope_theta", POSITIVE, 10000.0),
        rope_scaling=scaling,
        norm="rmsnorm",
        norm_epsilon=_read(config, "rms_norm_eps", POSITIVE, 1e-6),
        activation="swiglu",
        linear_bias=biases,
        qkv_bias=biases,
        tied_embeddings=_read(config, "tie_word_embeddings", SWITCH, False),
        attention_dropout=_read(config, "attention_dropout", PROBABILITY, 0.0),
        hidden_dropout=0.0,
        init_std=_read(config, "initializer_range", POSITIVE, 0.02),
    )


def hf_from_model(model: ModelConfig) -> dict[str, Any]:
    """A config.json that transformers 4 and 5 both read.

    Neither class has zero-centred gains: whoever writes the weights adds the 1 to them.
    """
    llama = model.positions == "rope"
    if llama:
        lacking = {
            "LayerNorm with rotary positions": model.norm != "rmsnorm",
            "GELU with rotary positions": model.activation != "swiglu",
            "--rotary-percent below 1": model.rotary_size != model.head_size,
            "--rotary-interleaved": model.rotary_interleaved,
            "--add-qkv-bias without the other biases": model.qkv_bias != model.linear_bias,
            "a hidden size that the heads do not divide": model.hidden_size % model.num_heads != 0,
        }
    else:
        lacking = {
            "--position-embedding-type none": model.positions == "none",
            "RMSNorm without rotary positions": model.norm != "layernorm",
            "--swiglu without rotary positions": model.activation == "swiglu",
            "--group-query-attention without rotary positions": (
                model.num_kv_heads != model.num_heads
            ),
            "--kv-channels other than hidden / heads": (
                model.head_size * model.num_heads != model.hidden_size
            ),
            "--disable-bias-linear without rotary positions": not (
                model.linear_bias and model.qkv_bias
            ),
        }
    lacking["--qk-layernorm"] = model.qk_norm
    if features := [feature for feature, used in lacking.items() if used]:
        named = listing(features, "and")
        raise UsageError(f"neither GPT-2 nor Llama in transformers can hold a model with {named}")
    return (_llama_json(model) if llama else _gpt2_json(model)) | {
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.tied_embeddings,
        "initializer_range": model.init_std,
    }


def _gpt2_json(model: ModelConfig) -> dict[str, Any]:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_inner": model.ffn_hidden_size,
        "n_head": model.num_heads,
        "n_positions": model.max_positions,
        "layer_norm_epsilon": model.norm_epsilon,
        "activation_function": "gelu" if model.activation == "gelu" else "gelu_new",
        "attn_pdrop": model.attention_dropout,
        "resid_pdrop": model.hidden_dropout,
        "embd_pdrop": model.hidden_dropout,
    }


def _llama_json(model: ModelConfig) -> dict[str, Any]:
    scaling = model.rope_scaling
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.ffn_hidden_size,
        "num_attention_heads": model.num_heads,
        "num_key_value_heads": model.num_kv_heads,
        "head_dim": model.head_size,
        "max_position_embeddings": model.max_positions,
        "rms_norm_eps": model.norm_epsilon,
        "hidden_act": "silu",
        "attention_bias": model.linear_bias,
        "mlp_bias": model.linear_bias,
        "attention_dropout": model.attention_dropout,
        "rope_theta": model.rotary_base,
        "rope_scaling": scaling
        and {
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": scaling.low_frequency_factor,
            "high_freq_factor": scaling.high_frequency_factor,
            "original_max_position_embeddings": scaling.original_length,
        },
    }
