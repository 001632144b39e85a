"""The architecture: everything that decides what a decoder computes.

Each field is declared here with its flags, and with what a resume does about it. Parsing, help,
saved settings, imports and the comparison with a checkpoint all follow from that. Checkpoints store
the fields by name, so a new one needs a default that leaves older models as they were.
"""

# One flag a line reads as a table.
# ruff: noqa: E501

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from megazero.config import limits
from megazero.config.experts import ExpertConfig
from megazero.config.flag import Flag
from megazero.config.latent import LATENT, LatentConfig
from megazero.config.lora import ALL_LINEARS
from megazero.config.rope import ROPE, SCALING_FLAGS, RopeScaling, scaling_flags, scaling_from_flags
from megazero.config.setting import Flags, setting, settings_of
from megazero.config.values import FRACTION, POSITIVE, PROBABILITY, SIZE, SWITCH, choice, words
from megazero.config.window import (
    SKIP_FREQUENCY,
    WINDOW_SIZE,
    shortest_period,
    spelled_pattern,
    window_pattern,
)
from megazero.errors import UsageError

Activation = Literal[
    "gelu_tanh", "gelu", "squared_relu", "swiglu", "geglu_tanh", "geglu", "quick_geglu"
]
_ACTIVATION_FLAGS: tuple[Activation, ...] = ("swiglu", "quick_geglu", "squared_relu")
_LORA = ("lora_rank", True)


def _activation(flags: Flags) -> Activation:
    chosen = [name for name in _ACTIVATION_FLAGS if flags[name]]
    if len(chosen) > 1:
        raise UsageError("--swiglu, --quick-geglu and --squared-relu exclude each other; keep one")
    # Megatron has the tanh form only inside its fused bias + GELU kernel.
    exact = flags["disable_bias_linear"] or flags["no_bias_gelu_fusion"]
    return chosen[0] if chosen else "gelu" if exact else "gelu_tanh"


def _activation_flags(model: "ModelConfig") -> Flags:
    chosen: Flags = {name: model.activation == name for name in _ACTIVATION_FLAGS}
    return {**chosen, "no_bias_gelu_fusion": model.activation == "gelu" and model.linear_bias}


def _positions(flags: Flags) -> str:
    kind: str = flags["position_embedding_type"]
    return {"learned_absolute": "learned", "yarn": "rope"}.get(kind, kind)


def _position_flags(model: "ModelConfig") -> Flags:
    yarn = model.rope_scaling and model.rope_scaling.kind == "yarn"
    kind = "learned_absolute" if model.positions == "learned" else model.positions
    return {"position_embedding_type": "yarn" if yarn else kind}


def _if_rotary(name: str, otherwise: object) -> Any:
    return lambda flags: flags[name] if _positions(flags) == "rope" else otherwise


def _lora_targets(flags: Flags) -> tuple[str, ...]:
    names = re.findall(r"[^\s,'\"\[\]]+", " ".join(flags["lora_targets"] or ()))
    return tuple(names or [ALL_LINEARS]) if flags["lora_rank"] else ()


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ExpertConfig, LatentConfig):
    # fmt: off
    num_layers: int = setting(Flag("num_layers", limits.LAYERS, "Transformer blocks. Required.", aliases=("encoder_num_layers",)))
    hidden_size: int = setting(Flag("hidden_size", limits.WIDTH, "Width of the residual stream. Required."))
    ffn_hidden_size: int = setting(Flag("ffn_hidden_size", limits.MLP_WIDTH, "Width of the MLP. Default: 4 x hidden, or with --swiglu 8/3 x hidden, rounded down to a multiple of 64."))
    num_heads: int = setting(Flag("num_attention_heads", limits.WIDTH, "Query heads. Required."))
    num_kv_heads: int = setting(
        Flag("group_query_attention", SWITCH, "Share each key/value head among several query heads."),
        Flag("num_query_groups", limits.WIDTH, "Key/value heads.", 1, needs=("group_query_attention", True)),
        Flag("num_key_value_heads", limits.WIDTH, "The two flags above in one.", implies=("group_query_attention", True), saved=False),
        label="--num-query-groups",
        read=lambda flags: flags["num_query_groups" if flags["group_query_attention"] and not flags["multi_latent_attention"] else "num_attention_heads"],
        write=lambda model: {"group_query_attention": True, "num_query_groups": model.num_kv_heads},
    )
    # Of a query or a key. Only latent attention has values of another size.
    head_size: int = setting(
        Flag("kv_channels", limits.WIDTH, "Size of one head. Default: hidden / heads."),
        Flag("qk_head_dim", limits.WIDTH, "With latent attention: the channels of a query or a key that are not rotated.", 128, needs=LATENT),
        read=lambda flags: flags["qk_head_dim"] + flags["qk_pos_emb_head_dim"] if flags["multi_latent_attention"] else flags["kv_channels"],
        write=lambda model: {"kv_channels": model.head_size} | ({"qk_head_dim": model.head_size - model.rotary_size} if model.latent_attention else {}),
    )
    # With learned positions it is a table's height, and so it is fixed.
    max_positions: int = setting(
        Flag("max_position_embeddings", SIZE, "The longest sequence that the model takes. Default: --seq-length."),
        resume="free", overrides_import=True,
    )
    # Unpadded. 0 until the tokenizer has been read.
    vocab_size: int = setting(
        Flag("vocab_size", limits.VOCABULARY, "Vocabulary before padding. Default: the tokenizer's."),
        read=lambda flags: flags["vocab_size"] or 0,
    )
    positions: Literal["learned", "rope", "none"] = setting(
        Flag("position_embedding_type", choice("learned_absolute", "rope", "yarn", "none"), "How positions are encoded. yarn is rope with YaRN's scaling.", "learned_absolute"),
        Flag("use_rotary_position_embeddings", SWITCH, "Older spelling.", implies=("position_embedding_type", "rope"), saved=False),
        Flag("no_position_embedding", SWITCH, "No learned positions; rotary ones stay.", saved=False),
        default="learned", read=_positions, write=_position_flags,
    )
    rotary_base: float = setting(
        Flag("rotary_base", POSITIVE, "Base of the rotary frequencies.", 10000.0, aliases=("rotary_position_embeddings_theta",), needs=ROPE),
        default=10000.0, resume="finetune", overrides_import=True, read=_if_rotary("rotary_base", 10000.0),
    )
    rotary_percent: float = setting(
        Flag("rotary_percent", FRACTION, "Share of a head's channels that is rotated.", 1.0, needs=ROPE),
        default=1.0, read=lambda flags: 1.0 if flags["multi_latent_attention"] else _if_rotary("rotary_percent", 1.0)(flags),
    )
    rotary_interleaved: bool = setting(
        Flag("rotary_interleaved", SWITCH, "Rotate neighbouring channels together, instead of the two halves.", needs=ROPE),
        default=False, read=_if_rotary("rotary_interleaved", False),
    )
    rope_scaling: RopeScaling | None = setting(
        *SCALING_FLAGS, label="the rotary scaling (--use-rope-scaling, --rotary-scaling-factor)",
        default=None, resume="finetune", overrides_import=True,
        read=scaling_from_flags, write=lambda model: scaling_flags(model.rope_scaling),
    )
    norm: Literal["layernorm", "rmsnorm"] = setting(
        Flag("normalization", choice("LayerNorm", "RMSNorm"), "The kind of every norm.", "LayerNorm"),
        default="layernorm", read=lambda flags: flags["normalization"].lower(),
        write=lambda model: {"normalization": "RMSNorm" if model.norm == "rmsnorm" else "LayerNorm"},
    )
    norm_epsilon: float = setting(
        Flag("norm_epsilon", limits.DIVISOR, "Added to a norm's variance.", 1e-5, aliases=("layernorm_epsilon",)),
        default=1e-5, resume="finetune",
    )
    zero_centered_gain: bool = setting(Flag("apply_layernorm_1p", SWITCH, "Store a norm's gain around zero and apply 1 + weight."), default=False)
    qk_norm: bool = setting(Flag("qk_layernorm", SWITCH, "Normalise each head's queries and keys."), default=False)
    activation: Activation = setting(
        Flag("swiglu", SWITCH, "A gated SiLU MLP instead of GELU."),
        Flag("quick_geglu", SWITCH, "A gated MLP with quick GELU, x sigmoid(1.702 x)."),
        Flag("squared_relu", SWITCH, "The square of ReLU instead of GELU."),
        Flag("no_bias_gelu_fusion", SWITCH, "Exact GELU instead of the tanh form, as in Megatron."),
        label="the activation (--swiglu, --quick-geglu, --squared-relu, --no-bias-gelu-fusion)",
        default="gelu_tanh", read=_activation, write=_activation_flags,
    )
    linear_bias: bool = setting(
        Flag("disable_bias_linear", SWITCH, "No biases in linear layers. Also makes GELU exact, as in Megatron."),
        label="the use of biases (--disable-bias-linear)", default=True,
        read=lambda flags: not flags["disable_bias_linear"],
        write=lambda model: {"disable_bias_linear": not model.linear_bias},
    )
    qkv_bias: bool = setting(
        Flag("add_qkv_bias", SWITCH, "Keep the query, key and value biases under --disable-bias-linear."),
        label="the use of attention's input biases (--add-qkv-bias)", default=True,
        read=lambda flags: flags["add_qkv_bias"] or not flags["disable_bias_linear"],
        write=lambda model: {"add_qkv_bias": model.qkv_bias and not model.linear_bias},
    )
    tied_embeddings: bool = setting(
        Flag("untie_embeddings_and_output_weights", SWITCH, "Give the output layer its own weights."),
        label="the embeddings' tie (--untie-embeddings-and-output-weights)", default=True, overrides_import=True,
        read=lambda flags: not flags["untie_embeddings_and_output_weights"],
        write=lambda model: {"untie_embeddings_and_output_weights": not model.tied_embeddings},
    )
    # How many keys a windowed layer's query sees, its own included.
    window: int | None = setting(
        Flag("window_size", WINDOW_SIZE, "Sliding-window attention: a token sees itself and this many before it."),
        label="the window (--window-size, plus 1)", default=None, resume="finetune",
        read=lambda flags: flags["window_size"] and int(flags["window_size"].split(",")[0]) + 1,
        write=lambda model: {"window_size": model.window and f"{model.window - 1},0"},
    )
    # Whether each layer is windowed. It repeats.
    window_pattern: tuple[bool, ...] = setting(
        Flag("window_attn_skip_freq", SKIP_FREQUENCY, "Every Nth layer has full attention. Or a list that repeats, with 1 for a windowed layer and 0 for a full one.", needs=("window_size", True)),
        default=(True,), resume="finetune",
        read=lambda flags: window_pattern(flags["window_attn_skip_freq"] or "[1]"),
        write=lambda model: {"window_attn_skip_freq": model.window and spelled_pattern(model.window_pattern)},
    )
    attention_softcap: float | None = setting(
        Flag("attn_logit_softcapping", limits.DIVISOR, "Attention scores become X tanh(score / X)."),
        default=None, resume="finetune",
    )
    attention_dropout: float = setting(
        Flag("attention_dropout", PROBABILITY, "Dropout on attention probabilities. An imported model's default is its own.", 0.1),
        default=0.1, resume="free", overrides_import=True,
    )
    hidden_dropout: float = setting(
        Flag("hidden_dropout", PROBABILITY, "Dropout on the embeddings and on each branch's output. An imported model's default is its own.", 0.1),
        default=0.1, resume="free", overrides_import=True,
    )
    init_std: float = setting(
        Flag("init_method_std", limits.DIVISOR, "Standard deviation of the initial weights.", 0.02),
        default=0.02, resume="unchecked", overrides_import=True,
    )

    lora_rank: int | None = setting(
        Flag("lora_rank", limits.WIDTH, "Freeze the model of --init-from-hf, and train LoRA adapters of this rank.", aliases=("lora_r",)),
        default=None, overrides_import=True,
    )
    lora_alpha: float | None = setting(
        Flag("lora_alpha", POSITIVE, "An adapter's term is multiplied by alpha / rank. Default: the rank.", needs=_LORA),
        default=None, overrides_import=True,
        read=lambda flags: flags["lora_rank"] and float(flags["lora_alpha"] or flags["lora_rank"]),
    )
    lora_dropout: float = setting(
        Flag("lora_dropout", PROBABILITY, "Dropout on each adapter's input.", 0.0, needs=_LORA),
        default=0.0, resume="free", overrides_import=True,
        read=lambda flags: flags["lora_dropout"] if flags["lora_rank"] else 0.0,
    )
    lora_targets: tuple[str, ...] = setting(
        Flag("lora_targets", words("MODULE ...", longest=1000), "PEFT's target_modules, such as q_proj v_proj. Default: every linear of the blocks.", aliases=("lora_target_modules",), needs=_LORA),
        default=(), resume="unchecked", overrides_import=True,
        read=_lora_targets, write=lambda model: {"lora_targets": list(model.lora_targets) or None},
    )
    # What those names mean in a block: see config/lora.py.
    lora_matrices: tuple[str, ...] = setting(label="what --lora-targets names", default=())

    # Megatron has no flags for these. They come from a config.json.
    attention_scale: float | None = setting(label="the scale of attention's scores", default=None)  # None: 1 / sqrt(head size).
    window_rotary_base: float | None = setting(label="the windowed layers' own rotary base", default=None)  # It is never scaled.
    post_norms: bool = setting(label="the norm after each branch", default=False)
    scale_embeddings: bool = setting(label="the embeddings' factor of sqrt(hidden size)", default=False)
    logit_softcap: float | None = setting(label="the soft cap on the logits", default=None)
    # Its lookup gives the embedding no gradient.
    padding_token: int | None = setting(label="the padding token", default=None, resume="free")

    # Of a user's ModelSpec. None is the built-in decoder, whichever family it came from.
    model_type: str | None = setting(label="the model's type (--model)", default=None)
    options: Mapping[str, Any] = setting(label="--model-options", default={}, resume="free")
    # fmt: on

    @property
    def rotary_size(self) -> int:
        """How many of a head's channels are rotated."""
        return self.qk_pos_emb_head_dim or int(self.head_size * self.rotary_percent)

    @property
    def residual_init_std(self) -> float:
        """Smaller for what is added to the residual stream, which sums two such terms a layer."""
        return self.init_std / math.sqrt(2 * self.num_layers)

    @property
    def gated_mlp(self) -> bool:
        return "glu" in self.activation

    def window_of(self, layer: int) -> int | None:
        return self.window if self.window_pattern[layer % len(self.window_pattern)] else None

    @property
    def expert_layers(self) -> list[int]:
        return list(filter(self.has_experts, range(self.num_layers)))

    def without(self, *parts: type) -> "ModelConfig":
        """With the fields of ExpertConfig or LatentConfig at their defaults."""
        defaults: dict[str, Any] = {f.name: f.default for part in parts for f in fields(part)}
        return replace(self, **defaults)

    def without_lora(self) -> "ModelConfig":
        """The base model, which is also the architecture of the merged one."""
        names = (name for name in MODEL_SETTINGS if name.startswith("lora_"))
        return replace(self, **{name: getattr(ModelConfig, name) for name in names})

    def normalized(self) -> "ModelConfig":
        """In its one shortest spelling, so that equal models compare equal."""
        model = self._shortest_windows()._shortest_experts()
        if model.attention_latent_norm_epsilon == model.norm_epsilon:
            return replace(model, attention_latent_norm_epsilon=None)
        return model

    def _shortest_experts(self) -> "ModelConfig":
        layers = list(map(self.has_experts, range(self.num_layers)))
        if not any(layers):
            return self.without(ExpertConfig)
        model = replace(self, expert_pattern=shortest_period(layers))
        if self.router_kept_groups != self.router_groups:
            return model
        return replace(model, router_groups=None, router_kept_groups=None, router_group_best=None)

    def _shortest_windows(self) -> "ModelConfig":
        layers = [self.window_of(layer) is not None for layer in range(self.num_layers)]
        if not any(layers):
            return replace(self, window=None, window_pattern=(True,), window_rotary_base=None)
        return replace(self, window_pattern=shortest_period(layers))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ModelConfig":
        """From `dataclasses.asdict`, by way of JSON."""
        scaling = stored["rope_scaling"]
        values: dict[str, Any] = {k: (*x,) if isinstance(x, list) else x for k, x in stored.items()}
        values["rope_scaling"] = scaling and RopeScaling(**scaling)
        return cls(**values)


MODEL_SETTINGS = settings_of(ModelConfig)


def may_change(field: str, model: ModelConfig) -> bool:
    """False for a field that is changeable as a rule, but that shapes a weight in this model."""
    return not (field == "max_positions" and model.positions == "learned")
