"""From flags, or a Hugging Face model, to a ModelConfig."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megazero.config.files import read_mapping
from megazero.config.flag import dashed, spelled
from megazero.config.flags import ARCHITECTURE, WORKING
from megazero.config.hub import locate
from megazero.config.huggingface import model_from_hf
from megazero.config.model import ModelConfig, RopeScaling
from megazero.config.settings import Settings


def resolve_model(settings: Settings) -> ModelConfig:
    if settings["num_key_value_heads"]:
        if settings.given("num_query_groups"):
            settings.one_of("num_key_value_heads", "num_query_groups")
        settings.settle({"num_query_groups": settings["num_key_value_heads"]})
    model = _imported(settings) if settings["init_from_hf"] else _described(settings)
    return replace(
        model,
        attention_dropout=settings["attention_dropout"],
        hidden_dropout=settings["hidden_dropout"],
        init_std=settings["init_method_std"],
    )


def _described(settings: Settings) -> ModelConfig:
    settings.require("num_layers", "hidden_size", "num_attention_heads")
    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    if not settings["kv_channels"] and hidden % heads:
        settings.fail(
            f"--hidden-size {hidden} is not divisible by --num-attention-heads {heads}; "
            "change either, or give the size of a head with --kv-channels"
        )
    ffn = 8 * hidden // 3 // 64 * 64 if settings["swiglu"] else 4 * hidden
    if not ffn and not settings["ffn_hidden_size"]:
        settings.fail(f"--swiglu with --hidden-size {hidden} needs --ffn-hidden-size")
    derived = {
        "ffn_hidden_size": ffn,
        "kv_channels": hidden // heads,
        "max_position_embeddings": settings["seq_length"] or 1,
    }
    settings.settle({name: settings[name] or value for name, value in derived.items()})
    if settings["no_position_embedding"] and settings["position_embedding_type"] != "rope":
        if settings["position_embedding_type"] != "none":
            settings.ignore("position_embedding_type", "beside --no-position-embedding")
        settings.settle({"position_embedding_type": "none"})
    if settings["swiglu"]:
        settings.ignore("no_bias_gelu_fusion", "beside --swiglu")
    return _architecture({flag.name: settings[flag.name] for flag in ARCHITECTURE.flags})


def _imported(settings: Settings) -> ModelConfig:
    source = settings["init_from_hf"]
    model = model_from_hf(read_mapping(locate(source, "config.json"), syntax=".json"))
    own = {flag.name: flag.fallback for flag in ARCHITECTURE.flags} | _flags_of(model)
    for name in filter(settings.given, own):
        _compare(settings, name, own)
    settings.drop(*own)
    settings.settle({name: value for name, value in own.items() if value is not None})
    for name in ("attention_dropout", "hidden_dropout"):
        if not settings.given(name) and settings[name] != getattr(model, name):
            settings.notices.append(
                f"{dashed(name)} is {settings[name]} by default; "
                f"{source} was configured with {getattr(model, name)}"
            )
    return model


def _compare(settings: Settings, name: str, own: dict[str, Any]) -> None:
    """Report a given flag that departs from the imported model's `own` flags."""
    source, given = f"--init-from-hf {settings['init_from_hf']}", spelled((name, settings[name]))
    value = settings[name]
    if name == "num_key_value_heads":
        name = "num_query_groups"
    elif name == "no_position_embedding" and value and own["position_embedding_type"] != "rope":
        name, value = "position_embedding_type", "none"
    if _architecture(own | {name: value}) != _architecture(own):
        theirs = f"has {spelled((name, own[name]))}" if own[name] else "does without it"
        settings.problems.append(f"{given} contradicts {source}, which {theirs}; leave it out")
    elif value != own[name] and WORKING[name].saved:
        settings.notices.append(f"{given} has no effect on {source}")


def _architecture(flags: Mapping[str, Any]) -> ModelConfig:
    heads, biases = flags["num_attention_heads"], not flags["disable_bias_linear"]
    # Megatron has the tanh form only inside its fused bias + GELU kernel.
    fused = biases and not flags["no_bias_gelu_fusion"]
    model = ModelConfig(
        num_layers=flags["num_layers"],
        hidden_size=flags["hidden_size"],
        ffn_hidden_size=flags["ffn_hidden_size"],
        num_heads=heads,
        num_kv_heads=flags["num_query_groups"] if flags["group_query_attention"] else heads,
        head_size=flags["kv_channels"],
        max_positions=flags["max_position_embeddings"],
        vocab_size=flags["vocab_size"] or 0,
        positions=flags["position_embedding_type"].removesuffix("_absolute"),
        norm=flags["normalization"].lower(),
        norm_epsilon=flags["norm_epsilon"],
        zero_centered_gain=flags["apply_layernorm_1p"],
        qk_norm=flags["qk_layernorm"],
        activation="swiglu" if flags["swiglu"] else "gelu_tanh" if fused else "gelu",
        linear_bias=biases,
        qkv_bias=biases or flags["add_qkv_bias"],
        tied_embeddings=not flags["untie_embeddings_and_output_weights"],
    )
    if model.positions != "rope":
        return model
    return replace(
        model,
        rotary_base=flags["rotary_base"],
        rotary_percent=flags["rotary_percent"],
        rotary_interleaved=flags["rotary_interleaved"],
        rope_scaling=RopeScaling(flags["rope_scaling_factor"])
        if flags["use_rope_scaling"]
        else None,
    )


def _flags_of(model: ModelConfig) -> dict[str, Any]:
    """The flags that say what a Hugging Face model can say."""
    return {
        "num_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.ffn_hidden_size,
        "num_attention_heads": model.num_heads,
        "group_query_attention": True,
        "num_query_groups": model.num_kv_heads,
        "kv_channels": model.head_size,
        "max_position_embeddings": model.max_positions,
        "vocab_size": model.vocab_size,
        "position_embedding_type": "rope" if model.positions == "rope" else "learned_absolute",
        "rotary_base": model.rotary_base,
        "use_rope_scaling": model.rope_scaling is not None,
        "rope_scaling_factor": (model.rope_scaling or RopeScaling()).factor,
        "normalization": "RMSNorm" if model.norm == "rmsnorm" else "LayerNorm",
        "norm_epsilon": model.norm_epsilon,
        "swiglu": model.activation == "swiglu",
        "no_bias_gelu_fusion": model.activation == "gelu",
        "disable_bias_linear": not model.linear_bias,
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
    }
