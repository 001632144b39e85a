"""The layer contract: what a model must be for the pipeline to run it.

A model is a chain of layers: an embedding, blocks and a head. Each is called as
`forward(x, context)`. The embedding's x is None, and the head returns the language-model loss.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn

from megazero.pipeline.batch import MicroBatch
from megazero.sharding.parameter import ShardedParam

LOSS = "loss"  # The language-model loss, among the names of what layers report.


class TokenValues(NamedTuple):
    """A loss or a metric. It is averaged over the global batch's tokens."""

    name: str
    values: Tensor  # One for each of this rank's tokens, or a scalar for all of them.
    weight: float  # Its factor in the loss that is differentiated. 0 for a metric.
    masked: bool = True  # Only tokens with a loss count. Otherwise all but padding do.


@dataclass(frozen=True)
class FusedLoss:
    """From a head that computed its loss and its gradient in one pass."""

    total: Tensor | None  # The masked sum. None on the ranks that only hold a copy of it.
    hidden: Tensor  # Backward goes on from here, with `grad`.
    grad: Tensor | None


@dataclass(eq=False)
class LayerContext:
    """What one layer is told about one micro-batch."""

    batch: MicroBatch
    training: bool
    recomputing: bool = field(default=False, init=False)  # This forward has been run before.
    # For the head, which runs when its backward is due: the gradient of a token's loss.
    grad_scale: Tensor | None = field(default=None, init=False)
    reported: list[TokenValues] = field(default_factory=list, init=False)

    def token_values(self, key: str) -> Tensor:
        """A [batch, seq, ...] entry of the batch, as rows that match those of x."""
        raise NotImplementedError

    def counted_tokens(self, masked: bool) -> Tensor:
        """fp32 [this rank's tokens]: their weights in the mean of such `TokenValues`."""
        raise NotImplementedError

    @property
    def owns_tokens(self) -> bool:
        """Of the ranks that hold the same tokens, one counts them in a sum."""
        raise NotImplementedError


@dataclass(eq=False)
class Layer:
    """Its parameters have values only during its forward and backward."""

    name: str
    kind: Literal["embedding", "block", "head"]
    module: nn.Module
    forward: Callable[[Tensor | None, Any], Any]  # The module, perhaps compiled or checked.
    sharded_params: list[ShardedParam]
    backward_reads_parameters: bool = True

    @property
    def params_by_bucket(self) -> dict[str, list[ShardedParam]]:
        """A vocabulary table stands alone, so that a tied one is sharded alike at both ends."""
        buckets: dict[str, list[ShardedParam]] = {}
        for sharded in self.sharded_params:
            bucket = sharded.spec.name if sharded.spec.embedding else self.name
            buckets.setdefault(bucket, []).append(sharded)
        return buckets

    def buffers(self) -> dict[str, Tensor]:
        """Those that a checkpoint keeps, by their names in it."""
        saved = self.module.state_dict(keep_vars=True)
        named = self.module.named_buffers()
        return {f"{self.name}.{path}": buffer for path, buffer in named if path in saved}


class PipelineModel(Protocol):
    """A rank's share of a model."""

    @property
    def stages(self) -> Mapping[int, Sequence[Layer]]:
        """This rank's layers, by their stage's number."""

    @property
    def metric_names(self) -> Sequence[str]:
        """What those layers report beside the language-model loss."""

    def contexts(
        self, batch: MicroBatch, stage: int, training: bool
    ) -> Mapping[Layer, LayerContext]:
        """For each of the stage's layers."""

    def step_metrics(self) -> Mapping[str, Tensor]:
        """Collective, after the last backward: this rank's share of metrics of the whole step."""

    def activation_buffer(self, batch: MicroBatch) -> Tensor:
        """An empty tensor like those that pass between layers."""
