"""LayerNorm and RMSNorm."""

from torch import Tensor, nn

from megazero.kernels.bias import widen
from megazero.models.context import BuildContext
from megazero.sharding.spec import Constant, ParamSpec


class Norm(nn.Module):
    """The config's kind of norm, over the last dimension: the hidden size, a head, or `width`."""

    def __init__(
        self,
        build: BuildContext,
        width: int | None = None,
        *,
        per_head: bool = False,
        epsilon: float | None = None,
    ) -> None:
        super().__init__()
        config = self.config = build.config
        self.kernels, self.epsilon = build.kernels, epsilon or config.norm_epsilon
        self.rms = config.norm == "rmsnorm"
        shape = (width or (config.head_size if per_head else config.hidden_size),)
        # A rank sees only its own heads and, with sequence parallelism, only its own tokens.
        partial = per_head or build.parallel.sequence_parallel
        gain = 0 if config.zero_centered_gain else 1
        self.sharded_params = [
            build.parallel.declare(ParamSpec("", shape, Constant(start), partial_gradient=partial))
            for start in ([gain] if self.rms else [gain, 0])
        ]
        self.weight = self.sharded_params[0].param
        self.bias = None if self.rms else self.sharded_params[1].param

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.norm(x, *self._parameters_and_form())

    def with_residual(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        next_bias: Tensor | None = None,
        copy: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Fused add and norm. Gives a branch's input, and the residual for it: see `AddNorm`."""
        return self.kernels.add_norm(x, residual, *self._parameters_and_form(), next_bias, copy)

    def _parameters_and_form(self) -> tuple[Tensor, Tensor | None, float, bool]:
        gain = self.sharded_params[0].operand()
        if self.config.zero_centered_gain:
            gain = widen(gain) + 1
        bias = None if self.rms else self.sharded_params[1].operand()
        return gain, bias, self.epsilon, self.rms
