"""The last layer: the final norm, and the output layer fused with its loss."""

from torch import Tensor

from megazero.models.context import BuildContext, Context
from megazero.models.embedding import own_unit
from megazero.models.norm import Norm
from megazero.pipeline.layers import LossLayer
from megazero.sharding.parameter import ShardedParam
from megazero.tensor_parallel.loss import fused_linear_cross_entropy


class LMHead(LossLayer):
    def __init__(self, build: BuildContext, table: ShardedParam) -> None:
        super().__init__()
        self.build, self.table = build, table
        self.norm = Norm(build, "final_norm")
        self.units = {"final_norm": self.norm.sharded_params} | own_unit(table)

    def loss(self, x: Tensor, context: Context, grad_scale: Tensor | None) -> Tensor:
        hidden = self.norm(x)
        total, grad = fused_linear_cross_entropy(
            hidden,
            self.table,
            context.batch.labels.flatten(),
            context.batch.loss_mask.flatten(),
            grad_scale,
            self.build.parallel,
            self.build.kernels,
        )
        if grad is not None:
            hidden.backward(grad)
        return total
