"""The feed-forward branch, split over the tensor-parallel ranks by its inner channels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megazero.config.model import Activation, ModelConfig
from megazero.kernels.bias import add_bias
from megazero.kernels.interface import GEGLU_FORMS, Kernels
from megazero.models.context import BuildContext, ForwardContext
from megazero.sharding.spec import Segment
from megazero.tensor_parallel.fp8_mlp import Fp8Mlp
from megazero.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear


def activate(
    kernels: Kernels, activation: Activation, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    """A gated one takes x as [rows, gate then up], and no `bias`."""
    if activation == "swiglu":
        return kernels.swiglu(x)
    if activation in GEGLU_FORMS:
        return kernels.geglu(x, GEGLU_FORMS[activation])
    if activation == "squared_relu":
        return F.relu(add_bias(x, bias)).square()
    return kernels.bias_gelu(x, bias, activation != "gelu")


def up_segments(config: ModelConfig, width: int) -> tuple[Segment, ...]:
    return tuple(Segment(part, width) for part in (["gate", "up"] if config.gated_mlp else ["up"]))


class MLP(nn.Module):
    """[this rank's tokens, hidden] -> the same. `width` and `bias` default to the config's."""

    FUSED_PARTS = ("up", "down")
    fuses = False  # Set once the layer is made, if those parts are the stock ones.
    fp8: Fp8Mlp | None = None  # It takes the place of both linears and the activation.

    def __init__(
        self, build: BuildContext, *, width: int | None = None, bias: bool | None = None
    ) -> None:
        super().__init__()
        config = build.config
        self.activation, self.gated, self.kernels = (
            config.activation,
            config.gated_mlp,
            build.kernels,
        )
        hidden, inner = config.hidden_size, width or config.ffn_hidden_size
        biased = config.linear_bias if bias is None else bias
        self.up = ColumnParallelLinear(build, hidden, up_segments(config, inner), bias=biased)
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
        if not self.fuses:
            return self.down(activate(self.kernels, self.activation, self.up(x)))
        if self.fp8 is not None and not torch.compiler.is_compiling():
            y = self.fp8(x, self.up.weight, self.down.weight)
            return y if add_to is None else add_to + y
        seeds = context.seeds.adapters
        x = self.up(x, add_bias=self.gated, seeds=seeds)
        # An activation without a gate adds the bias.
        x = activate(
            self.kernels, self.activation, x, None if self.gated else self.up.bias_operand()
        )
        return self.down(x, add_bias=add_bias, add_to=add_to, seeds=seeds)
