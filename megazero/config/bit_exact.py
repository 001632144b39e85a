"""--bit-exact: its flags, the layouts that can keep it, and the form in which they run."""

# One flag a line reads as a table.
# ruff: noqa: E501

from collections.abc import Iterator
from dataclasses import replace

from megazero.config import limits
from megazero.config.flag import Flag
from megazero.config.layout import LayoutConfig
from megazero.config.model import ModelConfig
from megazero.config.values import SWITCH

# fmt: off
BIT_EXACT_FLAGS = (
    Flag("bit_exact", SWITCH, "Every layout gives the same bits, and each metrics line has a fingerprint for `megazero replay`."),
    Flag("bit_exact_slices", limits.RANKS, "Compute as this many tensor-parallel ranks would. The tensor-parallel size must divide it. Default: the checkpoint's, or else that size.", needs=("bit_exact", True)),
)
# fmt: on


def exact_layout(layout: LayoutConfig) -> LayoutConfig:
    """Without the choices that would change a kernel's shapes."""
    return replace(
        layout,
        micro_batch_size=1,
        sequence_parallel=layout.tensor > 1,
        tp_comm_overlap=False,
        vocab_multiple=LayoutConfig.vocab_multiple,
    )


def layout_notices(layout: LayoutConfig) -> Iterator[str]:
    """What `exact_layout` changes."""
    exact = exact_layout(layout)
    if layout.micro_batch_size > 1:
        yield f"--bit-exact takes one sample at a time, so --micro-batch-size {layout.micro_batch_size} runs as 1"
    if layout.sequence_parallel != exact.sequence_parallel:
        yield "--bit-exact turns --sequence-parallel on"
    if layout.tp_comm_overlap:
        yield "--tp-comm-overlap has no effect with --bit-exact, which cuts no matmul"
    if layout.vocab_multiple != exact.vocab_multiple:
        yield f"--make-vocab-size-divisible-by runs as {exact.vocab_multiple} with --bit-exact"


def model_problems(model: ModelConfig) -> Iterator[str]:
    if model.num_experts:
        yield (
            "--bit-exact does not go with --num-experts or --expert-model-parallel-size, as an "
            "expert's matmul takes the tokens of whichever samples meet there; leave it out"
        )


def layout_problems(layout: LayoutConfig, slices: int, seq_length: int) -> Iterator[str]:
    if layout.context > 1:
        yield (
            f"--bit-exact does not go with --context-parallel-size {layout.context}, which cuts "
            "attention's sums; leave one of them out"
        )
    if slices % layout.tensor:
        yield (
            f"--tensor-model-parallel-size {layout.tensor} does not divide the run's "
            f"--bit-exact-slices {slices}; use a size that does"
        )
    if seq_length % slices:
        yield (
            f"--bit-exact cuts each sample into {slices} slices, which do not divide "
            f"--seq-length {seq_length}; make it a multiple of {slices}"
        )
