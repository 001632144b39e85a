"""LayerNorm and RMSNorm."""

from torch import Tensor, nn

from megazero.kernels.bias import widen
from megazero.models.context import BuildContext
from megazero.sharding.spec import Constant, ParamSpec


class Norm(nn.Module):
    def __init__(self, build: BuildContext, name: str, *, per_head: bool = False) -> None:
        super().__init__()
        config = self.config = build.config
        self.kernels = build.kernels
        self.rms = config.norm == "rmsnorm"
        shape = (config.head_size if per_head else config.hidden_size,)
        # A rank sees only its own heads and, with sequence parallelism, only its own tokens.
        partial = per_head or build.parallel.sequence_parallel
        starts = {"weight": 0 if config.zero_centered_gain else 1} | (
            {} if self.rms else {"bias": 0}
        )
        self.sharded_params = [
            build.parallel.declare(
                ParamSpec(f"{name}.{kind}", shape, Constant(start), partial_gradient=partial)
            )
            for kind, start in starts.items()
        ]
        self.weight = self.sharded_params[0].param
        self.bias = None if self.rms else self.sharded_params[1].param

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.norm(x, *self._parameters_and_form())

    def branch(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        next_bias: Tensor | None = None,
        copy: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The input of a residual branch, and the stream that it is added to: see `AddNorm`."""
        return self.kernels.add_norm(x, residual, *self._parameters_and_form(), next_bias, copy)

    def _parameters_and_form(self) -> tuple[Tensor, Tensor | None, float, bool]:
        gain = self.sharded_params[0].operand()
        if self.config.zero_centered_gain:
            gain = widen(gain) + 1
        bias = None if self.rms else self.sharded_params[1].operand()
        return gain, bias, self.config.norm_epsilon, self.rms
