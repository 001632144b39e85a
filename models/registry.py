"""The families by `model_type`, and the way between a config.json and a ModelConfig."""

import math
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from megazero.config.experts import BALANCING_FIELDS
from megazero.config.huggingface import ROPE_KEYS, HfConfig, read_quantization
from megazero.config.model import MODEL_SETTINGS, ModelConfig
from megazero.config.values import listing
from megazero.errors import UsageError
from megazero.models.spec import DECODER, ModelSpec

# The files in families/. A model that flags describe is exported as the first that can hold it.
_FILES = (
    "gpt2",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3",
    "mixtral",
    "qwen3_moe",
    "deepseek_v3",
)
_SPECS = [import_module(f"megazero.models.families.{file}").SPEC for file in _FILES]
FAMILIES: dict[str, ModelSpec] = {spec.model_type: spec for spec in _SPECS}
# These change no logit, or mean something only to a user's own spec.
_NOT_EXPORTED = {"hidden_dropout", "padding_token", "model_type", "options", *BALANCING_FIELDS}
# Several spellings of one thing, which must not be mixed.
_WRITTEN_TOGETHER = (ROPE_KEYS, ("decoder_sparse_step", "mlp_only_layers"))


def family_of(config_json: Mapping[str, Any], own: ModelSpec = DECODER) -> ModelSpec:
    """The spec that reads this config.json. A user's `own` comes before ours."""
    kind = config_json.get("model_type")
    if kind == own.model_type and own.from_hf:
        return own
    if not isinstance(kind, str) or kind not in FAMILIES:
        inner = config_json.get("text_config")
        text = isinstance(inner, Mapping) and str(inner.get("model_type")) in FAMILIES
        advice = "; save its language model alone, with transformers" if text else ""
        raise UsageError(
            f"config.json has model_type {kind!r}; only {listing(FAMILIES, 'and')} can be "
            f"loaded{advice}"
        )
    return FAMILIES[kind]


def model_from_hf(
    config_json: Mapping[str, Any], own: ModelSpec = DECODER, notices: list[str] | None = None
) -> ModelConfig:
    """The architecture. An absent key has transformers' default."""
    config, read = HfConfig(config_json), family_of(config_json, own).from_hf
    assert read is not None
    read_quantization(config)
    config.expect("is_causal", True)
    model = read(config).normalized()
    if notices is not None:
        notices += (f"config.json: {notice}" for notice in config.notices)
    return model


def hf_from_model(
    model: ModelConfig, own: ModelSpec = DECODER, source: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """A config.json that transformers 4 and 5 both read.

    `source` is the one that the model was imported from. All of it is kept that still holds.
    """
    model = model.without_lora()
    if own.to_hf:
        families = [own]
    elif own.has_own_layers:
        raise UsageError(f"the ModelSpec of {own.model_type} has no to_hf to export it with")
    else:
        kind = source and source.get("model_type")
        families = sorted(FAMILIES.values(), key=lambda family: family.model_type != kind)
    lacking = {family.model_type: _lacking(family, model) for family in families}
    nearest = min(families, key=lambda family: lacking[family.model_type][0])
    if features := lacking[nearest.model_type][1]:
        raise UsageError(
            f"no class in transformers can hold this model; the nearest, {nearest.model_type}, "
            f"differs in {listing(features, 'and')}"
        )
    written = _written(nearest, model)
    if not source or source.get("model_type") != nearest.model_type:
        return written
    before = _written(nearest, model_from_hf(source, nearest))
    changed = {key for key in written.keys() | before.keys() if written.get(key) != before.get(key)}
    for keys in _WRITTEN_TOGETHER:
        changed.update(keys if changed.intersection(keys) else ())
    # The weights were dequantised, and neither the model's own code nor further heads are written.
    changed.update(("quantization_config", "auto_map"))
    kept = {key: value for key, value in source.items() if key not in changed}
    kept |= dict.fromkeys(kept.keys() & {"num_nextn_predict_layers", "num_mtp_layers"}, 0)
    return kept | {key: written[key] for key in written.keys() & {*changed, "architectures"}}


def _written(family: ModelSpec, model: ModelConfig) -> dict[str, Any]:
    assert family.to_hf is not None
    return {"model_type": family.model_type} | family.to_hf(model)


def _lacking(family: ModelSpec, model: ModelConfig) -> tuple[float, list[str]]:
    """How much would not come back, were the model written as this family and read again."""
    if family.from_hf is None:
        return 0, []
    try:
        back = model_from_hf(_written(family, model), family)
    except UsageError as error:
        return math.inf, [str(error)]
    if not back.zero_centered_gain:  # The export adds the 1 to the gains.
        model = replace(model, zero_centered_gain=False)
    if len(model.expert_layers) == model.num_layers:  # No layer has the dense width.
        model = replace(model, ffn_hidden_size=back.ffn_hidden_size)
    labels = [
        setting.label
        for name, setting in MODEL_SETTINGS.items()
        if name not in _NOT_EXPORTED and getattr(back, name) != getattr(model, name)
    ]
    return len(labels), labels
