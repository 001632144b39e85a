"""A parameter on one rank: its declaration, its values, and where its gradient goes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from megazero.sharding.spec import ParamSpec


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands in for values that are elsewhere: the true shape, one element of memory, all NaN."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


class ShardedParam:
    def __init__(self, spec: ParamSpec, param: nn.Parameter) -> None:
        self.spec = spec
        self.param = param
        # An fp32 view of the flat gradient buffer, while that is open.
        self.main_grad: Tensor | None = None
        # Whether `main_grad` holds a gradient yet. The first write replaces it, which spares a pass
        # that fills it with zeros.
        self.written = False
        # While this is a list, gradient work is put there and not done.
        self.deferred: list[Callable[[], None]] | None = None

    @classmethod
    def declare(
        cls, spec: ParamSpec, ranks: int, dtype: torch.dtype, device: torch.device
    ) -> "ShardedParam":
        """One of `ranks` tensor-parallel shares. It has no memory until a flat buffer binds it."""
        return cls(spec, nn.Parameter(placeholder(spec.local_shape(ranks), dtype, device)))

    def bind(self, values: Tensor) -> None:
        self.param.data = values

    def unbind(self, nothing: Tensor) -> None:
        """Let go of the values. `nothing` is a scalar placeholder."""
        self.param.data = nothing.expand(self.param.shape)

    def add_gradient(self, grad: Tensor) -> None:
        def add(target: Tensor, written: bool) -> None:
            (target.add_ if written else target.copy_)(grad)

        self.write(add)

    def add_rows(self, rows: Tensor, grads: Tensor) -> None:
        def add(target: Tensor, written: bool) -> None:
            (target if written else target.zero_()).index_add_(0, rows, grads.float())

        self.write(add)

    def collect(self) -> None:
        """Move what autograd left on the parameter into the flat buffer."""
        if (grad := self.param.grad) is not None:
            self.param.grad = None
            self.add_gradient(grad.to_dense())

    def write(self, add: Callable[[Tensor, bool], None]) -> None:
        """Have `add(grad, written)` add to the gradient, now or when deferred work is done."""

        @torch.no_grad()
        def run() -> None:
            assert self.main_grad is not None, (
                f"the gradient buffer of {self.spec.name} is not open"
            )
            add(self.main_grad, self.written)
            self.written = True

        if not self.param.requires_grad:
            return
        if self.deferred is None:
            run()
        else:
            self.deferred.append(run)
