"""The feed-forward branch, split over the tensor-parallel ranks by its inner channels."""

import torch.nn.functional as F
from torch import Tensor, nn

from megazero.kernels import bias
from megazero.kernels.interface import GEGLU_FORMS
from megazero.models.context import BuildContext, ForwardContext
from megazero.sharding.spec import Segment
from megazero.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear


class MLP(nn.Module):
    """[this rank's tokens, hidden] -> the same."""

    FUSED_PARTS = ("up", "down")
    fuses = False  # Set once the layer is made, if those parts are the stock ones.

    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        config = build.config
        self.activation, self.kernels = config.activation, build.kernels
        hidden, inner, biased = config.hidden_size, config.ffn_hidden_size, config.linear_bias
        segments = [
            Segment(part, inner) for part in (["gate", "up"] if config.gated_mlp else ["up"])
        ]
        self.up = ColumnParallelLinear(build, hidden, segments, bias=biased)
        self.down = RowParallelLinear(
            build, inner, hidden, bias=biased, std=config.residual_init_std
        )

    def forward(
        self,
        x: Tensor,
        context: ForwardContext,
        *,
        add_bias: bool = True,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """The keywords are RowParallelLinear's, for a block that fuses the residual sum."""
        activation, kernels, up = self.activation, self.kernels, self.up
        gated, seeds = activation == "swiglu" or activation in GEGLU_FORMS, context.seeds.adapters
        x = up(x, add_bias=gated, seeds=seeds) if self.fuses else up(x)
        if activation == "swiglu":
            x = kernels.swiglu(x)
        elif gated:
            x = kernels.geglu(x, GEGLU_FORMS[activation])
        else:  # The activation adds the bias.
            up_bias = up.bias_operand() if self.fuses else None
            if activation == "squared_relu":
                x = F.relu(bias.add_bias(x, up_bias)).square()
            else:
                x = kernels.bias_gelu(x, up_bias, activation != "gelu")
        if not self.fuses:
            return self.down(x)
        return self.down(x, add_bias=add_bias, add_to=add_to, seeds=seeds)
