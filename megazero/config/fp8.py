"""FP8 for the blocks' matmuls: its flags, and the layouts that cut none of its blocks."""

# One flag a line reads as a table.
# ruff: noqa: E501

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from megazero.config.flag import Flag
from megazero.config.layout import LayoutConfig
from megazero.config.model import ModelConfig
from megazero.config.values import COUNT, SWITCH, choice

_ON, _ENDS = ("fp8_format", True), ("first_last_layers_bf16", True)
_FORMATS = choice("e4m3", "hybrid", "none")
_FORMAT = replace(
    _FORMATS, convert=lambda raw: None if (name := _FORMATS.convert(raw)) == "none" else name
)
BY_TENSOR = ("delayed", "tensorwise")  # Their scales would follow the micro-batch and the layout.

# fmt: off
FP8_FLAGS = (
    Flag("fp8_format", _FORMAT, "Run the blocks' matmuls in FP8. hybrid runs as e4m3, and none turns a file's off."),
    Flag("fp8_recipe", choice("blockwise", "mxfp8", *BY_TENSOR), "blockwise is for Hopper, and mxfp8 for Blackwell. The others run as blockwise.", "delayed", needs=_ON),
    Flag("fp8_wgrad", SWITCH, "Weight gradients too.", True, negation="no_fp8_wgrad", needs=_ON),
    Flag("first_last_layers_bf16", SWITCH, "Leave the first and the last layers out of FP8.", needs=_ON),
    Flag("num_layers_at_start_in_bf16", COUNT, "How many of the first.", 1, needs=_ENDS),
    Flag("num_layers_at_end_in_bf16", COUNT, "How many of the last.", 1, needs=_ENDS),
)
# fmt: on


@dataclass(frozen=True)
class Fp8Config:
    recipe: Literal["blockwise", "mxfp8"] = "blockwise"
    wgrad: bool = True
    spared_first: int = 0  # Layers.
    spared_last: int = 0

    @property
    def block(self) -> int:
        """This many neighbours along a matmul's sum share a scale."""
        return 128 if self.recipe == "blockwise" else 32

    def covers(self, layer: int, num_layers: int) -> bool:
        return self.spared_first <= layer < num_layers - self.spared_last


def fp8_problems(
    fp8: Fp8Config, model: ModelConfig, layout: LayoutConfig, seq_length: int
) -> Iterator[str]:
    block, tensor, context = fp8.block, layout.tensor, layout.context
    rule = f"--fp8-recipe {fp8.recipe} scales blocks of {block}"
    for name, width, is_split in _widths(model, tensor):
        if width % block:
            yield f"{rule}, which do not divide {name} of {width}; change it, or leave FP8 out"
        elif is_split and width % (block * tensor):
            yield f"{rule}, and --tensor-model-parallel-size {tensor} would cut one in {name} of {width}"
    if model.num_kv_heads < tensor:
        yield (
            f"with --tensor-model-parallel-size {tensor}, ranks share the {model.num_kv_heads} key/value "
            "heads, and FP8 would round each rank's part of their gradient apart"
        )
    if context > 1 and seq_length % (2 * context * block):
        yield (
            f"{rule} tokens, and --context-parallel-size {context} would cut one; use a "
            f"--seq-length that is a multiple of {2 * context * block}"
        )
    elif layout.micro_batch_size * seq_length % block:
        yield (
            f"{rule} tokens, which do not divide --micro-batch-size {layout.micro_batch_size} x "
            f"--seq-length {seq_length}; change either"
        )


def _widths(model: ModelConfig, tensor: int) -> Iterator[tuple[str, int, bool]]:
    """The built-in linears' edges, and whether tensor parallelism splits each."""
    heads, values = model.num_heads, model.v_head_dim or model.head_size
    yield "--hidden-size", model.hidden_size, False
    yield "the queries' width", heads * model.head_size, True
    if model.latent_attention:
        yield "--q-lora-rank", model.q_lora_rank or 0, False
        yield "--kv-lora-rank", model.kv_lora_rank or 0, False
        yield "the values' width", heads * values, True
        yield "the keys' plain width", heads * (model.head_size - model.rotary_size), True
    elif tensor == 1:
        yield "the keys' and values' width", 2 * model.num_kv_heads * values, False
    elif model.num_kv_heads >= tensor:
        yield "the keys' width", model.num_kv_heads * values, True
    if len(model.expert_layers) < model.num_layers:
        yield "--ffn-hidden-size", model.ffn_hidden_size, True
    yield "the shared expert's width", model.shared_expert_size or 0, True
