"""Mistral: a Llama without biases, whose layers may have a sliding window."""

from dataclasses import replace
from typing import Any

from megazero.config.huggingface import HfConfig, layer_types, read_windows
from megazero.config.model import ModelConfig
from megazero.models.families import llama
from megazero.models.spec import ModelSpec


def from_hf(config: HfConfig) -> ModelConfig:
    config.with_defaults(
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
    )
    model = llama.read_decoder(config)
    return replace(model, **read_windows(config, [True] * model.num_layers))


def to_hf(model: ModelConfig) -> dict[str, Any]:
    written = llama.write_decoder(model, "MistralForCausalLM") | {"sliding_window": model.window}
    # transformers loads a Mistral with layer_types as its Ministral class, which reads them.
    return written if all(model.window_pattern) else written | {"layer_types": layer_types(model)}


SPEC = ModelSpec(model_type="mistral", from_hf=from_hf, to_hf=to_hf, hf_names=llama.NAMES)
