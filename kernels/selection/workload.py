"""The shapes that a run gives its kernels on one rank."""

from collections import Counter
from dataclasses import dataclass

import torch

from megazero.config.fp8 import Fp8Config
from megazero.config.model import ModelConfig

OPTIMIZER_OPERATIONS = ("sum_squares", "adamw")


def _activation_operations(model: ModelConfig) -> tuple[str, ...]:
    if model.gated_mlp:
        return ("swiglu" if model.activation == "swiglu" else "geglu",)
    return () if model.activation == "squared_relu" else ("bias_gelu",)


@dataclass(frozen=True)
class Workload:
    model: ModelConfig | None
    dtype: torch.dtype
    micro_batch_size: int
    seq_length: int
    tensor_size: int
    document_masks: bool
    context_size: int = 1  # A rank has this share of each sample.
    has_past: bool = False  # Attention gets more keys than queries.
    fp8: Fp8Config | None = None
    bit_exact: bool = False

    @classmethod
    def of(
        cls,
        model: ModelConfig,
        *,
        dtype: torch.dtype,
        micro_batch_size: int,
        seq_length: int,
        tensor_size: int,
        document_masks: bool,
        context_size: int = 1,
        has_past: bool = False,
        fp8: Fp8Config | None = None,
        bit_exact: bool = False,
    ) -> "Workload":
        sizes = micro_batch_size, seq_length, tensor_size
        return cls(model, dtype, *sizes, document_masks, context_size, has_past, fp8, bit_exact)

    @classmethod
    def optimizer_only(cls, dtype: torch.dtype = torch.bfloat16) -> "Workload":
        """For a caller's own model, whose parameters have this type."""
        return cls(None, dtype, 0, 0, 1, False)

    @property
    def own_length(self) -> int:
        """The kernels are tried on this many tokens of a sample."""
        return -(-self.seq_length // self.context_size)

    @property
    def windows(self) -> list[int | None]:
        """The window of each kind of layer, the most common first. None is full attention."""
        if self.model is None:
            return []
        layers = map(self.model.window_of, range(self.model.num_layers))
        counts = Counter(w if w and w < self.seq_length else None for w in layers)
        # In a tie the window goes first, as backends differ more on it.
        return sorted(counts, key=lambda window: (-counts[window], window is None))

    @property
    def operations(self) -> tuple[str, ...]:
        """The fields of `Kernels` that the run may call."""
        if self.model is None:
            return OPTIMIZER_OPERATIONS
        rotates_apart = self.model.qk_norm or self.model.latent_attention
        return (
            "attention",
            "norm",
            "add_norm",
            "bias_dropout_add",
            *_activation_operations(self.model),
            # Without a norm in between, the split does the rotation.
            *(("rope",) if self.model.positions == "rope" and rotates_apart else ()),
            "split_qkv",
            "logit_statistics",
            "logit_gradients",
            *(("fp8_cast",) if self.fp8 else ()),
            *(("swiglu_fp8_cast",) if self.fp8 and self.model.activation == "swiglu" else ()),
            # A bit-exact norm is a sum of integers. Its AdamW stays PyTorch's, which has the same
            # code for every element, wherever a shard begins.
            *(("add_fixed_point",) if self.bit_exact else OPTIMIZER_OPERATIONS),
        )
