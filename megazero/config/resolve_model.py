"""From flags, a Hugging Face config.json or a checkpoint's model, to a ModelConfig."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megazero.config.files import read_mapping
from megazero.config.flag import dashed, spelled
from megazero.config.flags import MODEL_FLAGS, WORKING
from megazero.config.hub import locate
from megazero.config.lora import target_matrices
from megazero.config.model import MODEL_SETTINGS, ModelConfig, may_change
from megazero.config.plugins import Plugin, read_options
from megazero.config.rope import ROPE, rescaled
from megazero.config.run import Plugins
from megazero.config.settings import Settings
from megazero.models.registry import family_of, hf_from_model, model_from_hf
from megazero.models.spec import DECODER, ModelSpec

# Flags that exclude each other, with their values when off. Giving one sets the others aside.
_EXCLUSIVE: tuple[dict[str, object], ...] = (
    {
        "use_rope_scaling": False,
        "rotary_seq_len_interpolation_factor": None,
        "position_embedding_type": "rope",
    },
    {"swiglu": False, "quick_geglu": False, "squared_relu": False},
)


def resolve_plugins(settings: Settings) -> Plugins:
    found = {}
    for name in ("model", "dataset"):
        if settings[name] and name in settings.objects:
            settings.fail(f"{dashed(name)} is given beside pretrain's {name}=; keep one")
        if settings[name] or name in settings.objects:
            found[name] = Plugin(dashed(name), settings[name], settings.objects.get(name))
    plugins = Plugins(**found)
    if plugins.dataset and not callable(value := plugins.dataset.load()):
        settings.fail(f"{plugins.dataset} must be a function, not a {type(value).__name__}")
    return plugins


def resolve_model(settings: Settings, plugins: Plugins) -> ModelConfig:
    spec = plugins.spec
    if settings["num_key_value_heads"]:
        if settings.given("num_query_groups"):
            settings.one_of("num_key_value_heads", "num_query_groups")
        settings.settle({"num_query_groups": settings["num_key_value_heads"]})
    source = settings.one_of("init_from_hf", "hf_config")
    if source or settings.stored_model:
        settings.ignore("rope_type", "on a given model; use --position-embedding-type")
    if settings.stored_model:
        model = _amended(settings, settings.stored_model, "the checkpoint", has_weights=False)
    elif source:
        base = model_from_hf(source_config(settings[source]), spec, settings.notices)
        named = spelled((source, settings[source]))
        model = _amended(settings, base, named, has_weights=source == "init_from_hf")
    else:
        model = _described(settings)
    model = _of_spec(settings, model.normalized(), spec)
    _check_experts(settings, model)
    if not model.lora_rank or settings.stored_model:
        return model
    if spec.has_own_layers:
        settings.fail(
            f"--lora-rank cannot adapt the layers of {plugins.model}; leave it out, and freeze "
            "parameters with requires_grad_(False) in the model"
        )
    family = family_of(source_config(settings[source]) if source else hf_from_model(model), spec)
    return replace(model, lora_matrices=target_matrices(model, family.hf_names))


def _check_experts(settings: Settings, model: ModelConfig) -> None:
    if not model.num_experts:
        if settings["num_experts"]:
            settings.fail(f"--moe-layer-freq gives none of the {model.num_layers} layers experts")
        return
    fresh = not (settings["init_from_hf"] or settings.stored_model)
    if fresh and model.router_topk == 1 and model.router_normalizes:
        settings.fail(
            "the weight of one chosen expert is always 1, so the router would not learn; add "
            "--moe-router-pre-softmax to --moe-router-topk 1"
        )
    types, coefficients = settings["moe_router_load_balancing_type"], settings["moe_aux_loss_coeff"]
    if any(coefficients) and (len(types) != len(coefficients) or len(types) > len(set(types))):
        settings.fail(
            f"{spelled(('moe_aux_loss_coeff', coefficients))} must give one coefficient for each "
            f"of {spelled(('moe_router_load_balancing_type', types))}, which must differ"
        )
    if model.aux_loss_coefficient:
        settings.notices.append(
            "aux_loss balances each sample, as seq_aux_loss does, so that the micro-batch size "
            "does not change it; that is Megatron's aux_loss at --micro-batch-size 1"
        )
    if model.linear_bias:
        settings.notices.append("the router and the experts have no biases; the other layers do")


def source_config(name_or_dir: str) -> dict[str, Any]:
    return read_mapping(locate(name_or_dir, "config.json"), syntax=".json")


def _of_spec(settings: Settings, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
    if spec is DECODER:
        settings.ignore("model_options", "without --model")
        return replace(model, model_type=None, options={})
    inherited = {key: value for key, value in model.options.items() if key in spec.options}
    options = read_options(spec.options, inherited | (settings["model_options"] or {}))
    settings.settle({"model_options": options or None})
    return replace(model, model_type=spec.model_type, options=options)


def _described(settings: Settings) -> ModelConfig:
    settings.require("num_layers", "hidden_size", "num_attention_heads")
    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    _settle_latent_positions(settings)
    if not (settings["kv_channels"] or settings["multi_latent_attention"]) and hidden % heads:
        settings.fail(
            f"--hidden-size {hidden} is not divisible by --num-attention-heads {heads}; "
            "change either, or give the size of a head with --kv-channels"
        )
    ffn = 8 * hidden // 3 // 64 * 64 if settings["swiglu"] else 4 * hidden
    if not ffn and not settings["ffn_hidden_size"]:
        settings.fail(f"--swiglu with --hidden-size {hidden} needs --ffn-hidden-size")
    derived = {
        "ffn_hidden_size": ffn,
        "kv_channels": max(1, hidden // heads),
        "max_position_embeddings": settings["seq_length"] or 1,
    }
    settings.settle({name: settings[name] or value for name, value in derived.items()})
    if settings["no_position_embedding"] and settings["position_embedding_type"] not in ROPE[1]:
        if settings["position_embedding_type"] != "none":
            settings.ignore("position_embedding_type", "beside --no-position-embedding")
        settings.settle({"position_embedding_type": "none"})
    for other in filter(settings.__getitem__, ("swiglu", "quick_geglu", "squared_relu")):
        settings.ignore("no_bias_gelu_fusion", f"beside {dashed(other)}")
    return ModelConfig(**_fields({flag.name: settings[flag.name] for flag in MODEL_FLAGS}))


def _settle_latent_positions(settings: Settings) -> None:
    """In Megatron, latent attention is always rotary, and --rope-type says how."""
    kind, positions = settings["rope_type"], "position_embedding_type"
    if not settings["multi_latent_attention"]:
        if kind == "yarn":
            settings.fail("--rope-type is latent attention's; use --position-embedding-type yarn")
    elif not settings.given(positions) or settings[positions] == "rope":
        scaled = settings["rotary_scaling_factor"] != 1
        settings.settle({positions: kind or ("yarn" if scaled else "rope")})


def _amended(settings: Settings, base: ModelConfig, named: str, has_weights: bool) -> ModelConfig:
    """`base`, with what the given flags change in it. Its weights allow only a few changes."""
    own, given = _flags_of(base), _given_flags(settings, base)
    for name, (value, stated) in given.items():
        changed = _changes(own, _overlaid(own, {name: value}))
        if has_weights and not all(_may_override(field, base) for field in changed):
            theirs = f"has {spelled((name, own[name]))}" if own[name] else "does without it"
            settings.problems.append(f"{stated} contradicts {named}, which {theirs}; leave it out")
        elif not changed and value != own[name] and not WORKING[name].needs:
            settings.notices.append(f"{stated} has no effect on {named}")
    flags = _overlaid(own, {name: value for name, (value, _) in given.items()})
    changes = _changes(own, flags)
    repeats = "moe_layer_freq" in given or 2 * len(base.expert_pattern) <= max(2, base.num_layers)
    if changes.get("num_layers", 0) > base.num_layers and not repeats:
        settings.fail(f"{named} does not say which new layers have experts; give --moe-layer-freq")
    if "ffn_hidden_size" in changes and base.num_experts and all(base.expert_pattern):
        settings.notices.append(f"--ffn-hidden-size is for dense layers, and {named} has none")
    if "rope_scaling" in changes:
        changes["rope_scaling"] = rescaled(base.rope_scaling, changes["rope_scaling"])
        if changes["rope_scaling"] is None:
            settings.notices.append(f"the flags turn off the rotary scaling of {named}")
    if has_weights:
        settings.left_to_import = {"attention_dropout", "hidden_dropout", "padding_token"} - {
            *given
        }
        if not settings["untie_embeddings_and_output_weights"]:
            settings.left_to_import.add("tied_embeddings")
    # A flag that departs from the model stays given, to get its notice if it needs another.
    settings.drop(*(name for name in own if flags[name] == own[name]))
    settings.settle({name: value for name, value in flags.items() if value is not None})
    return replace(base, **changes)


def _given_flags(settings: Settings, base: ModelConfig) -> dict[str, tuple[Any, str]]:
    """By their saved names: each one's value, and how it was stated."""
    given = {
        flag.name: (settings[flag.name], spelled((flag.name, settings[flag.name])))
        for flag in MODEL_FLAGS
        if settings.given(flag.name)
    }
    if "num_key_value_heads" in given:
        given["num_query_groups"] = given.pop("num_key_value_heads")
    if settings["no_position_embedding"] and base.positions != "rope":
        given["position_embedding_type"] = "none", "--no-position-embedding"
    implied = settings["use_rotary_position_embeddings"] and base.positions == "rope"
    if implied and settings["position_embedding_type"] == "rope":  # That is no word against YaRN.
        del given["position_embedding_type"]
    return {name: entry for name, entry in given.items() if WORKING[name].saved}


def _overlaid(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    flags = dict(own)
    for group in _EXCLUSIVE:
        if any(given.get(name, off) not in (off, own[name]) for name, off in group.items()):
            learned = own["position_embedding_type"] == "learned_absolute"
            flags |= {n: off for n, off in group.items() if not (learned and off == "rope")}
    flags |= given
    if flags["position_embedding_type"] == "yarn":
        length = "yarn_original_max_position_embeddings"
        flags[length] = flags[length] or own["max_position_embeddings"]
    return flags


def _may_override(field: str, model: ModelConfig) -> bool:
    return MODEL_SETTINGS[field].overrides_import and may_change(field, model)


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that differ, with their new values."""
    old, new = _fields(before), _fields(after)
    return {field: value for field, value in new.items() if value != old[field]}


def _fields(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: setting.read(flags) for name, setting in MODEL_SETTINGS.items() if setting.read}


def _flags_of(model: ModelConfig) -> dict[str, Any]:
    """Every architecture flag, saying as much of the model as flags can."""
    flags = {flag.name: flag.fallback for flag in MODEL_FLAGS}
    for setting in MODEL_SETTINGS.values():
        flags |= setting.write(model)
    return flags
