"""The fields of a ModelConfig that describe a mixture of experts, with Megatron's flags."""

# One flag a line reads as a table.
# ruff: noqa: E501

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from megazero.config import limits
from megazero.config.flag import Flag
from megazero.config.setting import Flags, setting
from megazero.config.values import SIZE, SWITCH, choice, several
from megazero.config.window import SKIP_FREQUENCY, spelled_pattern, window_pattern

_EXPERTS = ("num_experts", True)
# One expert is a dense model, as in Megatron-DeepSpeed.
_COUNT = replace(limits.EXPERTS, convert=lambda raw: count if (count := limits.EXPERTS.convert(raw)) > 1 else None)  # fmt: skip
_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")
_LOSS_TYPES = several(choice(*_LOSSES, "none"))


def _setting(*flags: Flag, default: Any, read: Callable[[Flags], Any] | None = None, **rules: Any) -> Any:  # fmt: skip
    """A field that keeps its default in a dense model."""

    def read_if_experts(values: Flags) -> Any:
        if not values["num_experts"]:
            return default
        return read(values) if read else values[flags[0].name]

    needing = (replace(flag, needs=flag.needs or _EXPERTS) for flag in flags)
    return setting(*needing, default=default, read=read_if_experts, **rules)


def _pattern(flags: Flags) -> tuple[bool, ...]:
    text = flags["moe_layer_freq"]
    return (True, *[False] * (int(text) - 1)) if text.isdecimal() else window_pattern(text)


def _normalizes(flags: Flags) -> bool:
    if flags["moe_router_score_function"] == "softmax":
        return not flags["moe_router_pre_softmax"]
    return bool(flags["moe_router_topk"] > 1)


def _kept_groups(flags: Flags) -> int | None:
    return flags["moe_router_num_groups"] and flags["moe_router_group_topk"]


def _coefficient(loss: str) -> Callable[[Flags], float]:
    def read(flags: Flags) -> float:
        pairs = zip(
            flags["moe_router_load_balancing_type"], flags["moe_aux_loss_coeff"], strict=False
        )
        return float(dict(pairs).get(loss, 0))

    return read


def _loss_flags(model: "ExpertConfig") -> Flags:
    used = {loss: value for loss in _LOSSES if (value := getattr(model, f"{loss}_coefficient"))}
    types, coefficients = zip(*(used or {"aux_loss": 0.0}).items(), strict=True)
    return {"moe_router_load_balancing_type": [*types], "moe_aux_loss_coeff": [*coefficients]}


_FREE: dict[str, Any] = {"resume": "free", "overrides_import": True}


@dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    # fmt: off
    num_experts: int | None = setting(Flag("num_experts", _COUNT, "Replace the MLP by this many experts, of which each token uses a few."), default=None)
    expert_ffn_size: int = _setting(
        Flag("moe_ffn_hidden_size", limits.MLP_WIDTH, "Width of one expert. Default: --ffn-hidden-size."),
        default=0, read=lambda flags: flags["moe_ffn_hidden_size"] or flags["ffn_hidden_size"],
        write=lambda model: {"moe_ffn_hidden_size": model.expert_ffn_size or None},
    )
    # Whether each layer has experts. It repeats.
    expert_pattern: tuple[bool, ...] = _setting(
        Flag("moe_layer_freq", SKIP_FREQUENCY, "Every Nth layer has experts, from the first. Or a list that repeats, with 1 for experts and 0 for a dense layer.", "1"),
        default=(True,), read=_pattern, write=lambda model: {"moe_layer_freq": spelled_pattern(model.expert_pattern)},
    )
    shared_expert_size: int | None = _setting(Flag("moe_shared_expert_intermediate_size", limits.MLP_WIDTH, "Add an MLP of this width that every token uses."), default=None)
    shared_expert_gate: bool = _setting(
        Flag("moe_shared_expert_gate", SWITCH, "Multiply its result by a learned sigmoid gate.", needs=("moe_shared_expert_intermediate_size", True)),
        default=False, read=lambda flags: bool(flags["moe_shared_expert_intermediate_size"] and flags["moe_shared_expert_gate"]),
    )
    router_topk: int = _setting(Flag("moe_router_topk", SIZE, "Experts per token.", 2, aliases=("topk",)), default=2, resume="finetune")
    router_score: Literal["softmax", "sigmoid", "sqrtsoftplus"] = _setting(
        Flag("moe_router_score_function", choice("softmax", "sigmoid", "sqrtsoftplus"), "From the router's logits to its scores.", "softmax"),
        default="softmax",
    )
    # Whether the chosen experts' scores are divided by their sum.
    router_normalizes: bool = _setting(
        Flag("moe_router_pre_softmax", SWITCH, "Take the softmax over all experts, and not over the chosen ones.", needs=("moe_router_score_function", "softmax")),
        label="the normalisation of the chosen experts' scores (--moe-router-pre-softmax)", default=True, read=_normalizes,
        write=lambda model: {"moe_router_pre_softmax": model.router_score == "softmax" and not model.router_normalizes},
    )
    router_scale: float = _setting(Flag("moe_router_topk_scaling_factor", limits.DIVISOR, "Multiplies the chosen experts' weights.", 1.0), default=1.0)
    router_groups: int | None = _setting(Flag("moe_router_num_groups", SIZE, "Divide the experts into this many groups of neighbours."), default=None, resume="finetune")
    router_kept_groups: int | None = _setting(
        Flag("moe_router_group_topk", SIZE, "A token's experts come from this many of the groups.", needs=("moe_router_num_groups", True)),
        default=None, resume="finetune", read=_kept_groups,
    )
    # A group's score is the sum of this many of its best experts' scores.
    router_group_best: int | None = _setting(
        label="the number of experts that score a group (--moe-router-topk / --moe-router-group-topk)", default=None, resume="finetune",
        read=lambda flags: (kept := _kept_groups(flags)) and flags["moe_router_topk"] // kept,
    )
    expert_bias: bool = _setting(Flag("moe_router_enable_expert_bias", SWITCH, "Balance the load by a bias on the choice of experts, as DeepSeek-V3 does."), default=False)

    expert_bias_rate: float = _setting(
        Flag("moe_router_bias_update_rate", limits.FACTOR, "How far that bias moves in a step.", 1e-3, needs=("moe_router_enable_expert_bias", True)),
        default=1e-3, **_FREE,
        read=lambda flags: flags["moe_router_bias_update_rate"] if flags["moe_router_enable_expert_bias"] else 1e-3,
    )
    aux_loss_coefficient: float = _setting(
        Flag("moe_router_load_balancing_type", _LOSS_TYPES, "Balancing losses. aux_loss runs as seq_aux_loss, which balances each sample. global_aux_loss takes the previous step's load.", ["aux_loss"]),
        Flag("moe_aux_loss_coeff", several(limits.FACTOR), "A coefficient for each.", [0.0]),
        label="the coefficient of aux_loss", default=0.0, read=_coefficient("aux_loss"), write=_loss_flags, **_FREE,
    )
    seq_aux_loss_coefficient: float = _setting(label="the coefficient of seq_aux_loss", default=0.0, read=_coefficient("seq_aux_loss"), **_FREE)
    global_aux_loss_coefficient: float = _setting(label="the coefficient of global_aux_loss", default=0.0, read=_coefficient("global_aux_loss"), **_FREE)
    z_loss_coefficient: float = _setting(Flag("moe_z_loss_coeff", limits.FACTOR, "Coefficient of the loss that keeps the router's logits small.", 0.0), default=0.0, **_FREE)
    # fmt: on

    def has_experts(self, layer: int) -> bool:
        return bool(self.num_experts) and self.expert_pattern[layer % len(self.expert_pattern)]


# They steer training, and change no logit of a trained model.
BALANCING_FIELDS = (*(f"{loss}_coefficient" for loss in (*_LOSSES, "z_loss")), "expert_bias_rate")


def router_problems(model: ExpertConfig) -> Iterator[str]:
    experts, topk = model.num_experts, f"--moe-router-topk {model.router_topk}"
    groups, kept = model.router_groups, model.router_kept_groups
    if not experts:
        return
    if model.router_topk > experts:
        yield f"{topk} is more than --num-experts {experts}"
    if model.expert_bias and model.router_score == "softmax":
        yield "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid"
    if not groups:
        return
    if experts % groups:
        yield f"--num-experts {experts} is not divisible by --moe-router-num-groups {groups}"
    elif not kept or kept > groups:
        yield f"--moe-router-num-groups {groups} needs a --moe-router-group-topk from 1 to {groups}"
    elif model.router_topk > kept * (size := experts // groups):
        yield f"{topk} is more than the experts in --moe-router-group-topk {kept} groups of {size}"
    elif not 0 < (model.router_group_best or 0) <= size:
        yield (
            f"a group of {size} experts cannot be scored by its best {model.router_group_best}, "
            f"with {topk} and --moe-router-group-topk {kept}; keep fewer groups"
        )
