"""Rotary scaling, which lets a model read past the length that it was trained on."""

# One flag a line reads as a table.
# ruff: noqa: E501

import math
from dataclasses import dataclass, replace
from typing import Literal

from megazero.config.flag import Flag
from megazero.config.setting import Flags
from megazero.config.values import NON_NEGATIVE, POSITIVE, SIZE, SWITCH
from megazero.errors import UsageError

ROPE = ("position_embedding_type", ("rope", "yarn"))
_YARN = ("position_embedding_type", "yarn")


@dataclass(frozen=True)
class RopeScaling:
    """Rotary frequencies divided by up to `factor`.

    linear divides all of them. llama3 and yarn leave those alone that turn often within
    `original_length`, divide those that turn seldom, and blend the ones in between.
    """

    factor: float = 8.0
    low_frequency_factor: float = 1.0  # Seldom is fewer turns than this: YaRN's beta_slow.
    high_frequency_factor: float = 4.0  # Often is more than this: its beta_fast.
    original_length: int = 8192
    kind: Literal["llama3", "linear", "yarn"] = "llama3"
    magnitude: float = 1.0  # YaRN multiplies cos and sin by it.
    truncate: bool = True  # YaRN rounds the blend's ends to whole channels.
    # Latent attention multiplies its scores by the square of `yarn_magnitude(factor, this)`.
    mscale_all_dim: float = 0.0

    @property
    def mscale(self) -> float:
        """The weight that gives `magnitude`, beside `mscale_all_dim`."""
        growth = yarn_magnitude(self.factor) - 1
        grown = self.magnitude * yarn_magnitude(self.factor, self.mscale_all_dim) - 1
        return round(grown / growth, 12) if growth else 1.0


def yarn_magnitude(factor: float, mscale: float = 1.0, mscale_all_dim: float = 0.0) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + mscale * growth) / (1 + mscale_all_dim * growth)


# fmt: off
SCALING_FLAGS = (
    Flag("use_rope_scaling", SWITCH, "Llama 3's scaling of the low rotary frequencies.", needs=ROPE),
    Flag("rope_scaling_factor", POSITIVE, "Its factor.", 8.0, needs=("use_rope_scaling", True)),
    Flag("rotary_seq_len_interpolation_factor", POSITIVE, "Linear scaling: positions are divided by this.", needs=ROPE),
    Flag("rotary_scaling_factor", POSITIVE, "YaRN's factor.", 1.0, needs=_YARN),
    Flag("yarn_original_max_position_embeddings", SIZE, "The length that the model was trained on. Default: an imported model's own, else 4096.", aliases=("original_max_position_embeddings",), needs=_YARN),
    Flag("yarn_beta_fast", POSITIVE, "Frequencies with more turns than this in that length are not scaled.", 32.0, needs=_YARN),
    Flag("yarn_beta_slow", POSITIVE, "Those with fewer than this are scaled in full.", 1.0, needs=_YARN),
    Flag("yarn_correction_range_round_to_int", SWITCH, "Round those two limits to whole channels.", True, negation="no_yarn_correction_range_round_to_int", needs=_YARN),
    Flag("mscale", POSITIVE, "cos and sin grow by 1 + 0.1 x this x ln(factor).", 1.0, needs=_YARN),
    Flag("mscale_all_dim", NON_NEGATIVE, "They shrink by the same term with this, and latent attention's scores grow by its square.", 0.0, needs=_YARN),
)
# fmt: on


def scaling_from_flags(flags: Flags) -> RopeScaling | None:
    if flags["position_embedding_type"] not in ROPE[1]:
        return None
    yarn = flags["position_embedding_type"] == "yarn"
    linear, llama3 = flags["rotary_seq_len_interpolation_factor"], flags["use_rope_scaling"]
    if yarn + bool(linear) + llama3 > 1:
        raise UsageError(
            "--use-rope-scaling, --rotary-seq-len-interpolation-factor and "
            "--position-embedding-type yarn exclude each other; keep one"
        )
    if linear:
        return RopeScaling(linear, kind="linear")
    if not yarn:
        return RopeScaling(flags["rope_scaling_factor"]) if llama3 else None
    factor, slow, fast = (
        flags[n] for n in ("rotary_scaling_factor", "yarn_beta_slow", "yarn_beta_fast")
    )
    if slow > fast:
        raise UsageError(f"--yarn-beta-slow {slow:g} is above --yarn-beta-fast {fast:g}; swap them")
    magnitude = yarn_magnitude(factor, flags["mscale"], flags["mscale_all_dim"])
    length = flags["yarn_original_max_position_embeddings"] or 4096
    truncate = flags["yarn_correction_range_round_to_int"]
    of_scores = flags["mscale_all_dim"] if flags["multi_latent_attention"] else 0.0
    return RopeScaling(factor, slow, fast, length, "yarn", magnitude, truncate, of_scores)


def scaling_flags(scaling: RopeScaling | None) -> Flags:
    if scaling is None:
        return {}
    if scaling.kind == "linear":
        return {"rotary_seq_len_interpolation_factor": scaling.factor}
    if scaling.kind == "llama3":
        return {"use_rope_scaling": True, "rope_scaling_factor": scaling.factor}
    weights = {"mscale": scaling.mscale, "mscale_all_dim": scaling.mscale_all_dim}
    return (weights if scaling.mscale_all_dim else {}) | {
        "rotary_scaling_factor": scaling.factor,
        "yarn_original_max_position_embeddings": scaling.original_length,
        "yarn_beta_fast": scaling.high_frequency_factor,
        "yarn_beta_slow": scaling.low_frequency_factor,
        "yarn_correction_range_round_to_int": scaling.truncate,
    }


def rescaled(own: RopeScaling | None, wanted: RopeScaling | None) -> RopeScaling | None:
    """`wanted` is from flags, which cannot say all that a model's `own` Llama 3 scaling does."""
    if own and wanted and own.kind == wanted.kind == "llama3":
        return replace(own, factor=wanted.factor)
    return wanted
