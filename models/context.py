"""What the layers are built with, and what they are told about each micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from megazero.config.fp8 import Fp8Config
from megazero.config.model import ModelConfig
from megazero.config.optimization import OptimizerConfig
from megazero.context_parallel.context import ContextParallel
from megazero.distributed.group import Group
from megazero.errors import UsageError
from megazero.expert_parallel.context import ExpertParallel
from megazero.kernels.interface import Kernels
from megazero.pipeline.layers import LayerContext
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import Constant, Normal, ParamSpec
from megazero.tensor_parallel.context import TensorParallel

Value = TypeVar("Value")


@dataclass(frozen=True)
class BuildContext:
    """Public: `config`, `tp_size`, `tp_rank`, `dtype`, `parameter` and `sum_over_batch`."""

    config: ModelConfig
    parallel: TensorParallel
    kernels: Kernels
    token_group: Group = field(default_factory=Group.alone)  # Those with the batch's other tokens.
    recompute_attention: bool = False
    vocab_multiple: int = 1
    tables: dict[str, ShardedParam] = field(default_factory=dict)  # A tied one is made once.
    context_parallel: ContextParallel = field(default_factory=ContextParallel)
    expert_parallel: ExpertParallel = field(default_factory=ExpertParallel)
    losses_by_layer: bool = False
    fp8: Fp8Config | None = None
    weights_stay: bool = True  # Gathered, from forward to backward.
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)

    @property
    def tp_size(self) -> int:
        return self.parallel.group.size

    @property
    def tp_rank(self) -> int:
        return self.parallel.group.rank

    @property
    def dtype(self) -> torch.dtype:
        return self.parallel.dtype

    @property
    def init_std(self) -> float:
        return self.config.init_std

    def parameter(
        self,
        shape: Sequence[int],
        *,
        split_dim: int | None = None,
        std: float | None = None,
        fill: float = 0.0,
        dtype: torch.dtype | None = None,
    ) -> nn.Parameter:
        """This rank's share of a parameter whose whole `shape` is split along `split_dim`.

        It starts from a normal distribution if `std` is given, and else as `fill`.
        """
        init = Constant(fill) if std is None else Normal(std)
        dim = None if split_dim is None else range(len(shape))[split_dim]
        return self.parallel.declare(ParamSpec("", tuple(shape), init, dim), dtype).param

    def sum_over_batch(self, x: Tensor) -> Tensor:
        """Collective, for `after_step`. From a sum over this rank's tokens to the whole step's."""
        total = x.clone(memory_format=torch.contiguous_format)
        if self.parallel.sequence_parallel:
            self.parallel.group.all_reduce(total)
        self.token_group.all_reduce(total)
        return total


class Seeds(NamedTuple):
    """One layer's dropout seeds. None where nothing is dropped."""

    heads: Tensor | None = None  # [batch, this rank's heads]
    attention_rows: Tensor | None = None  # [this rank's tokens]
    mlp_rows: Tensor | None = None
    adapters: Tensor | None = None  # [all tokens], the same for every layer


@dataclass(eq=False)
class ForwardContext(LayerContext):
    """Public: `batch`, `training`, `recomputing` and `token_values`.

    It has nothing that names its layer, so that all blocks share one compiled graph.
    """

    parallel: TensorParallel
    rotary: tuple[Tensor, Tensor] | None = None  # cos and sin: [batch, seq, pairs]
    seeds: Seeds = Seeds()
    # In the kernel's place: while generating, and in a check of a user's layer.
    other_attention: Callable[..., Tensor] | None = None
    kept: dict[object, Any] = field(default_factory=dict)  # By `once`.
    fused_losses: int = field(default=0, init=False)  # Calls of LMHead.forward.

    def token_values(self, key: str) -> Tensor:
        return self.parallel.own_tokens(self.batch[key].flatten(0, 1))

    def counted_tokens(self, masked: bool) -> Tensor:
        if masked:
            return self.token_values("loss_mask")
        if (padding := self.padding) is None:
            return torch.ones_like(self.token_values("loss_mask"))
        return (~padding).float()

    @property
    def padding(self) -> Tensor | None:
        """bool [this rank's tokens]."""
        padding = self.batch.padding
        return None if padding is None else self.parallel.own_tokens(padding.flatten())

    def once(self, module: nn.Module, make: Callable[[], Value]) -> Value:
        """What `make` gave the module in the first forward, which a recomputation repeats."""
        if module not in self.kept:
            self.kept[module] = make()
        elif not self.recomputing:
            raise UsageError(
                "a mixture of experts is called twice in one forward, or under "
                "torch.utils.checkpoint; use another, or --recompute-granularity full"
            )
        return self.kept[module]

    @property
    def owns_tokens(self) -> bool:
        return self.parallel.sequence_parallel or self.parallel.group.rank == 0
