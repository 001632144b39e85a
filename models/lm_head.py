"""The last layer: the final norm, and the output layer fused with its loss."""

from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from megazero.models.context import BuildContext, ForwardContext
from megazero.models.embedding import vocabulary_table
from megazero.models.norm import Norm
from megazero.pipeline.layers import FusedLoss
from megazero.tensor_parallel.loss import fused_linear_cross_entropy, sparse_linear_cross_entropy
from megazero.tensor_parallel.regions import copy_to_tensor_parallel_region, gather_columns


class LMHead(nn.Module):
    """[this rank's tokens, hidden] -> the cross-entropy, which a head returns as it is."""

    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        self.build, self.norm = build, Norm(build)
        for sharded, kind in zip(self.norm.sharded_params, ("weight", "bias"), strict=False):
            sharded.spec = replace(sharded.spec, name=f"final_norm.{kind}")
        self._table = vocabulary_table(build, "output.weight")
        self.weight = self._table.param

    def forward(self, x: Tensor, context: ForwardContext) -> FusedLoss:
        build, batch, hidden = self.build, context.batch, self.norm(x)
        context.fused_losses += 1
        # A forward that is only checked must add nothing to the table's gradient.
        grad_scale = None if context.recomputing else context.grad_scale
        loss = fused_linear_cross_entropy
        if batch.scored is not None:
            loss = partial(sparse_linear_cross_entropy, batch.scored)
        total, grad = loss(
            hidden,
            self._table,
            batch.labels.flatten(),
            batch.loss_mask.flatten(),
            grad_scale,
            build.parallel,
            build.kernels,
            build.config.logit_softcap,
        )
        return FusedLoss(total if build.tp_rank == 0 else None, hidden, grad)

    def logits(self, x: Tensor) -> Tensor:
        """fp32 [this rank's tokens, vocabulary]. Unlike `forward`, it holds all of them at once."""
        build = self.build
        own = F.linear(copy_to_tensor_parallel_region(build, self.norm(x)), self.weight)
        logits = gather_columns(own, self._table.spec, build.parallel).float()
        softcap = build.config.logit_softcap
        return softcap * (logits / softcap).tanh() if softcap else logits
