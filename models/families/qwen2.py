"""Qwen2 and Qwen2.5: a Llama with biases on the queries, keys and values alone."""

from dataclasses import replace
from typing import Any

from megazero.config.huggingface import HfConfig, layer_types, read_windows
from megazero.config.model import ModelConfig
from megazero.config.values import COUNT, SWITCH
from megazero.models.families import llama
from megazero.models.spec import ModelSpec


def read_qwen(config: HfConfig) -> ModelConfig:
    """Its config names a window even where it does not use one."""
    config.with_defaults(
        vocab_size=151936,
        intermediate_size=22016,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        sliding_window=4096,
    )
    model = llama.read_decoder(config)
    if not config.read("use_sliding_window", SWITCH, False):
        return model
    full = config.read("max_window_layers", COUNT, 28)
    return replace(model, **read_windows(config, [n >= full for n in range(model.num_layers)]))


def write_qwen(model: ModelConfig, architecture: str) -> dict[str, Any]:
    return llama.write_decoder(model, architecture) | {
        "use_sliding_window": model.window is not None,
        "sliding_window": model.window,
        "layer_types": layer_types(model),
    }


def from_hf(config: HfConfig) -> ModelConfig:
    return replace(read_qwen(config), qkv_bias=True)


def to_hf(model: ModelConfig) -> dict[str, Any]:
    return write_qwen(model, "Qwen2ForCausalLM")


SPEC = ModelSpec(model_type="qwen2", from_hf=from_hf, to_hf=to_hf, hf_names=llama.NAMES)
