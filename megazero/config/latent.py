"""The fields of a ModelConfig that describe multi-head latent attention, with Megatron's flags."""

# One flag a line reads as a table.
# ruff: noqa: E501

from dataclasses import dataclass
from typing import Any

from megazero.config import limits
from megazero.config.flag import Flag
from megazero.config.setting import setting
from megazero.config.values import SWITCH, Kind, choice

LATENT = ("multi_latent_attention", True)


def _setting(name: str, kind: Kind, help: str, default: object = None, **rules: Any) -> Any:
    """A field that is None under any other attention."""
    return setting(
        Flag(name, kind, help, default, needs=LATENT),
        default=None,
        read=lambda flags: flags[name] if flags[LATENT[0]] else None,
        write=lambda model: {name: getattr(model, name) or default},
        **rules,
    )


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    # fmt: off
    latent_attention: bool = setting(
        Flag("multi_latent_attention", SWITCH, "DeepSeek's attention: queries, keys and values come from narrow latents, which --qk-layernorm normalises."),
        Flag("rope_type", choice("rope", "yarn"), "Its rotary positions. Default: yarn, if --rotary-scaling-factor is given.", saved=False),
        default=False,
    )
    q_lora_rank: int | None = _setting("q_lora_rank", limits.WIDTH, "Width of the queries' latent. Default: they have none.")
    kv_lora_rank: int | None = _setting("kv_lora_rank", limits.WIDTH, "Width of the keys' and values' latent.", 32)
    qk_pos_emb_head_dim: int | None = _setting("qk_pos_emb_head_dim", limits.WIDTH, "Rotated channels of a query or a key. All heads share those of the key.", 64)
    v_head_dim: int | None = _setting("v_head_dim", limits.WIDTH, "Channels of a value.", 128)
    attention_latent_norm_epsilon: float | None = _setting("attention_latent_norm_epsilon", limits.DIVISOR, "Of the latents' norms. Default: --norm-epsilon.", resume="finetune")
    # fmt: on
