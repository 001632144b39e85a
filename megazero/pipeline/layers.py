"""What a model must be for the pipeline to run it: a chain of layers that ends in a loss."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor, nn

from megazero.pipeline.batch import MicroBatch
from megazero.sharding.parameter import ShardedParam


class Layer(nn.Module):
    """`forward(x, context)` gives the next activation. The first layer's x is None.

    The parameters have values only during forward and backward.
    """

    # The parameters that it uses, by ZeRO unit. Layers share a unit by giving the same name.
    units: Mapping[str, Sequence[ShardedParam]]
    # Blocks may be recomputed, and may have their weight gradients put off.
    is_block = False
    backward_reads_parameters = True

    @cached_property
    def sharded_params(self) -> list[ShardedParam]:
        return [sharded for unit in self.units.values() for sharded in unit]


class LossLayer(Layer):
    """The last layer. Its forward and backward are one call, made when backward is due."""

    def loss(self, x: Tensor, context: Any, grad_scale: Tensor | None) -> Tensor:
        """The sum of the tokens' losses. With `grad_scale`, also backpropagate that times it."""
        raise NotImplementedError


class PipelineModel(Protocol):
    """A rank's share of a model."""

    @property
    def stages(self) -> Mapping[int, Sequence[Layer]]:
        """This rank's layers, by their stage's number."""

    def context(self, batch: MicroBatch, stage: int, training: bool) -> Any:
        """Whatever the stage's layers need to know about a micro-batch."""

    def activation_buffer(self, batch: MicroBatch) -> Tensor:
        """An empty tensor like those that pass between layers."""
