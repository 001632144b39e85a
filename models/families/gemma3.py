"""Gemma 3's text model: Gemma 2 with Qwen3's head norms, and a second rotary base for windows."""

from dataclasses import replace
from typing import Any

from megazero.config.huggingface import HfConfig, read_rope
from megazero.config.model import ModelConfig
from megazero.config.values import POSITIVE, SIZE
from megazero.errors import UsageError
from megazero.models.families import gemma2, qwen3
from megazero.models.spec import ModelSpec


def from_hf(config: HfConfig) -> ModelConfig:
    config.with_defaults(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    by_layer_type = HfConfig(config.section("rope_parameters"))
    full = by_layer_type.section("full_attention") | config.section("rope_scaling")
    model = gemma2.read_gemma(config, config.read("sliding_window_pattern", SIZE, 6), full)
    base, scaling = read_rope(
        HfConfig({}),
        by_layer_type.section("sliding_attention"),
        config.read("rope_local_base_freq", POSITIVE, 10000.0),
        model.max_positions,
    )
    if scaling:
        raise UsageError(
            "config.json scales the rope_parameters of sliding_attention, which megazero does "
            "not compute; it scales those of full_attention only"
        )
    if config.get("attn_logit_softcapping"):
        config.notices.append("attn_logit_softcapping has no effect, as in transformers' Gemma 3")
    return replace(model, qk_norm=True, window_rotary_base=base)


def to_hf(model: ModelConfig) -> dict[str, Any]:
    base = {"rope_local_base_freq": model.window_rotary_base or model.rotary_base}
    return gemma2.write_gemma(model, "Gemma3ForCausalLM") | base


NAMES = qwen3.NAMES | gemma2.NAMES
SPEC = ModelSpec(model_type="gemma3_text", from_hf=from_hf, to_hf=to_hf, hf_names=NAMES)
