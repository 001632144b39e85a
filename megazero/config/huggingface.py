"""Reading and writing the parts of a Hugging Face config.json that families have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from megazero.config.model import ModelConfig
from megazero.config.rope import RopeScaling, yarn_magnitude
from megazero.config.values import (
    NON_NEGATIVE,
    POSITIVE,
    SIZE,
    SWITCH,
    Kind,
    integer,
    listing,
)
from megazero.errors import UsageError

ROPE_KEYS = (
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "rope_local_base_freq",
    "original_max_position_embeddings",
)
_LAYER_TYPES = {"sliding_attention": True, "full_attention": False}


class HfConfig(dict[str, Any]):
    """A config.json. Its readers name the key of a value that is wrong or not supported."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.notices: list[str] = []

    def with_defaults(self, **defaults: object) -> "HfConfig":
        """transformers' values for absent keys. A key that is null stays null."""
        for key, default in defaults.items():
            self.setdefault(key, default)
        return self

    def read(self, key: str, kind: Kind, default: object = None) -> Any:
        try:
            return kind.read(default if self.get(key) is None else self[key])
        except ValueError as error:
            raise UsageError(f"config.json: {key} {error}") from None

    def optional(self, key: str, kind: Kind) -> Any:
        return None if self.get(key) is None else self.read(key, kind)

    def expect(self, key: str, *supported: object) -> Any:
        """The key's value, which defaults to the first of the `supported` ones."""
        value = supported[0] if self.get(key) is None else self[key]
        if value not in supported:
            raise UsageError(
                f"config.json has {key} = {value!r}, which megazero does not compute; "
                f"it supports {listing(map(repr, supported), 'or')}"
            )
        return value

    def section(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.get(key) or {}, Mapping):
            raise UsageError(f"config.json: {key} must be a mapping, not {value!r}")
        return dict(value)


def read_rope(
    config: HfConfig, parameters: Mapping[str, Any], base: float, max_positions: int
) -> tuple[float, RopeScaling | None]:
    """The base and the scaling. transformers 5 has the base in `parameters`, 4 at the top."""
    rope = HfConfig({**config, "rope_type": parameters.get("type"), **parameters})
    rope.expect("partial_rotary_factor", 1.0)
    base = rope.read("rope_theta", POSITIVE, base)
    kind = rope.expect("rope_type", "default", "llama3", "linear", "yarn")
    if kind == "default":
        return base, None
    if kind == "linear":
        return base, RopeScaling(rope.read("factor", POSITIVE), kind="linear")
    key = "original_max_position_embeddings"  # transformers prefers the one at the top.
    length = config.optional(key, SIZE) or rope.read(key, SIZE, max_positions)
    if kind == "llama3":
        limits = (rope.read(key, POSITIVE) for key in ("low_freq_factor", "high_freq_factor"))
        return base, RopeScaling(rope.read("factor", POSITIVE), next(limits), next(limits), length)
    factor = rope.read("factor", POSITIVE, max_positions / length)
    weights = [rope.optional(key, NON_NEGATIVE) for key in ("mscale", "mscale_all_dim")]
    magnitude = yarn_magnitude(factor, *weights) if all(weights) else yarn_magnitude(factor)
    return base, RopeScaling(
        factor,
        rope.optional("beta_slow", NON_NEGATIVE) or 1.0,
        rope.optional("beta_fast", NON_NEGATIVE) or 32.0,
        length,
        "yarn",
        rope.read("attention_factor", POSITIVE, magnitude),
        rope.read("truncate", SWITCH, True),
    )


def write_rope(model: ModelConfig) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 reads too."""
    scaling = model.rope_scaling
    if scaling is None:
        return {"rope_theta": model.rotary_base, "rope_scaling": None}
    written: dict[str, Any] = {"rope_type": scaling.kind, "factor": scaling.factor}
    low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
    if scaling.kind == "llama3":
        written |= {"low_freq_factor": low, "high_freq_factor": high}
    if scaling.kind == "yarn":
        written |= {"beta_slow": low, "beta_fast": high, "attention_factor": scaling.magnitude}
        if scaling.mscale_all_dim:
            written |= {"mscale": scaling.mscale, "mscale_all_dim": scaling.mscale_all_dim}
        written |= {} if scaling.truncate else {"truncate": False}
    if scaling.kind != "linear":
        written["original_max_position_embeddings"] = scaling.original_length
    return {"rope_theta": model.rotary_base, "rope_scaling": written}


def read_windows(config: HfConfig, otherwise: Sequence[bool]) -> dict[str, Any]:
    """The window's fields. `otherwise` says which layers have it if `layer_types` does not."""
    types = config.get("layer_types")
    if types is not None and not (isinstance(types, list) and len(types) == len(otherwise)):
        raise UsageError(f"config.json: layer_types must list {len(otherwise)} layers")
    kinds = (HfConfig({"layer_types": t}).expect("layer_types", *_LAYER_TYPES) for t in types or ())
    layers = tuple(_LAYER_TYPES[kind] for kind in kinds) or tuple(otherwise)
    return {"window": config.optional("sliding_window", SIZE), "window_pattern": layers}


def layer_types(model: ModelConfig) -> list[str]:
    windows = map(model.window_of, range(model.num_layers))
    return ["sliding_attention" if window else "full_attention" for window in windows]


def read_quantization(config: HfConfig) -> tuple[int, int] | None:
    """The block that shares a scale, for weights in FP8 as DeepSeek publishes them."""
    if not (section := HfConfig(config.section("quantization_config"))):
        return None
    method, block = section.get("quant_method"), section.get("weight_block_size")
    if method != "fp8" or not (isinstance(block, list) and len(block) == 2):
        raise UsageError(
            f"config.json has a quantization_config with quant_method {method!r}; only fp8 with a "
            "weight_block_size is dequantised, so use the model's 16-bit release"
        )
    rows, columns = (
        HfConfig({"weight_block_size": n}).read("weight_block_size", SIZE) for n in block
    )
    return rows, columns


def read_padding_token(config: HfConfig, vocab_size: int) -> int | None:
    """Some older models have -1, which nn.Embedding counts from the end."""
    token = config.optional("pad_token_id", integer(-(2**31)))
    return token % vocab_size if token is not None and token < vocab_size else None
