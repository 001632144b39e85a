"""From --lora-targets, which has PEFT's module names, to the matrices of a block.

A matrix is named by its linear's path, such as "attention.out". Where transformers keeps a fused
linear's segments apart, each is a matrix, and the name ends with its number: "attention.qkv/2".
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from megazero.config.values import listing
from megazero.errors import UsageError

if TYPE_CHECKING:
    from megazero.config.model import ModelConfig

ALL_LINEARS = "all-linear"  # As PEFT spells it.


def _linears(model: "ModelConfig") -> list[str]:
    """The tensor-parallel ones that every block has. Experts are never adapted."""
    inputs = ["q_up" if model.q_lora_rank else "q", "kv_up"] if model.latent_attention else ["qkv"]
    attention = [f"attention.{name}" for name in (*inputs, "out")]
    return attention if model.num_experts else [*attention, "mlp.up", "mlp.down"]


def peft_modules(model: "ModelConfig", hf_names: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """By matrix: transformers' module, with {} for the block's number."""
    modules = {}
    for path in _linears(model):
        theirs = hf_names[f"layers.{{}}.{path}"]
        for number, module in enumerate(theirs):
            modules[f"{path}/{number}" if len(theirs) > 1 else path] = module
    return modules


def split_matrix(matrix: str) -> tuple[str, int | None]:
    """Its linear's path, and its segment."""
    path, _, segment = matrix.partition("/")
    return path, int(segment) if segment else None


def is_adapter(parameter: str) -> bool:
    return parameter.endswith((".lora.A", ".lora.B"))


def target_matrices(model: "ModelConfig", hf_names: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """As in PEFT, a target names every module whose path ends with it."""
    targets, modules = model.lora_targets, peft_modules(model, hf_names)

    def matches(target: str, module: str) -> bool:
        return target == ALL_LINEARS or module.endswith(f".{target}")

    for target in targets:
        if not any(matches(target, module) for module in modules.values()):
            names = dict.fromkeys(module.rpartition(".")[2] for module in modules.values())
            raise UsageError(
                f"--lora-targets {target} is not a linear of this model's blocks that LoRA adapts; "
                f"choose among {listing(names, 'and')}"
            )
    return tuple(x for x, module in modules.items() if any(matches(t, module) for t in targets))
