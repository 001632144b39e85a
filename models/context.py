"""What the layers are built with, and what they are told about each micro-batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from megazero.config.model import ModelConfig
from megazero.kernels.interface import Kernels
from megazero.pipeline.batch import MicroBatch
from megazero.tensor_parallel.context import TensorParallel


@dataclass(frozen=True)
class BuildContext:
    config: ModelConfig
    parallel: TensorParallel
    kernels: Kernels


class Seeds(NamedTuple):
    """One layer's dropout seeds. None where nothing is dropped."""

    heads: Tensor | None = None  # [batch, this rank's heads]
    attention_rows: Tensor | None = None  # [this rank's tokens]
    mlp_rows: Tensor | None = None


@dataclass(frozen=True)
class Context:
    batch: MicroBatch
    rotary: tuple[Tensor, Tensor] | None  # cos and sin: [batch, seq, pairs]
    seeds: Mapping[int, Seeds]  # By block number; empty when evaluating.
