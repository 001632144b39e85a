"""LayerNorm and RMSNorm."""

from torch import Tensor, nn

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
        return self.kernels.norm(x, self._gain(), self.bias, self.config.norm_epsilon, self.rms)

    def after_add(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum."""
        epsilon = self.config.norm_epsilon
        return self.kernels.add_norm(x, residual, self._gain(), self.bias, epsilon, self.rms)

    def _gain(self) -> Tensor:
        return self.weight + 1 if self.config.zero_centered_gain else self.weight
