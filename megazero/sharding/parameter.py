"""A parameter on one rank: its declaration, its values, and where its gradient goes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from megazero.sharding.spec import ParamSpec


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands in for values that are elsewhere: the true shape, one element of memory, all NaN."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


@dataclass
class DeferredGradients:
    """The gradient work that a split backward leaves for its second pass."""

    # Collectives that some writes wait for. All start first, so that other writes hide them.
    prefetches: list[Callable[[], None]] = field(default_factory=list)
    writes: list[Callable[[], None]] = field(default_factory=list)

    def run(self) -> None:
        for step in (*self.prefetches, *self.writes):
            step()


class _Redirect(torch.autograd.Function):
    """`values` in fp32. Their gradient goes to `sink`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, sink: Tensor) -> Tensor:
        return values.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class ShardedParam:
    def __init__(self, spec: ParamSpec, param: nn.Parameter) -> None:
        self.spec = spec
        self.param = param
        # An fp32 view of the flat gradient buffer, while that is open.
        self.main_grad: Tensor | None = None
        # Whether `main_grad` holds a gradient yet. The first write replaces it, which spares a pass
        # that fills it with zeros.
        self.written = False
        self.deferred: DeferredGradients | None = None  # While set, it takes all gradient work.
        # False where the gradient only duplicates that of another tensor-parallel rank.
        self.contributes = True
        # Its values in FP8, by whether they are transposed, until they change or leave.
        self.casts: dict[bool, Any] = {}
        self._sink: Tensor | None = None  # An fp32 leaf for the gradient: see `operand`.

    @classmethod
    def declare(
        cls, spec: ParamSpec, ranks: int, dtype: torch.dtype, device: torch.device
    ) -> "ShardedParam":
        """One of `ranks` tensor-parallel shares. It has no memory until a flat buffer binds it."""
        shape = spec.local_shape(ranks)
        sharded = cls(spec, nn.Parameter(placeholder(shape, dtype, device)))
        if len(shape) <= 1 and dtype.itemsize == 2:
            # Autograd would round a bias's or a gain's gradient to the parameter's type.
            sharded.param.grad_dtype = torch.float32
            sharded._sink = placeholder(shape, torch.float32, device).requires_grad_()
        return sharded

    @classmethod
    def adopt(
        cls, param: nn.Parameter, spec: ParamSpec, dtype: torch.dtype, device: torch.device
    ) -> "ShardedParam":
        """A plain parameter, whole on every rank. It stays the object that its module holds."""
        sharded = cls.declare(spec, 1, dtype, device)
        sharded.param.requires_grad_(param.requires_grad)
        torch.utils.swap_tensors(param, sharded.param)
        sharded.param = param
        return sharded

    def operand(self) -> Tensor:
        """A bias or a gain, to give to a kernel that differentiates it."""
        if self._sink is None or not torch.compiler.is_compiling():
            return self.param
        # Compiled graphs ignore `grad_dtype`, so their gradient is led to an fp32 leaf.
        return _Redirect.apply(self.param.detach(), self._sink)

    def bind(self, values: Tensor) -> None:
        self.param.data, self.casts = values, {}

    def unbind(self, nothing: Tensor) -> None:
        """Let go of the values. `nothing` is a scalar placeholder."""
        self.param.data, self.casts = nothing.expand(self.param.shape), {}

    def add_gradient(self, grad: Tensor) -> None:
        grad = grad.detach()

        def add(target: Tensor, written: bool) -> None:
            (target.add_ if written else target.copy_)(grad)

        self.write(add)

    def add_rows(self, rows: Tensor, grads: Tensor) -> None:
        grads = grads.detach()

        def add(target: Tensor, written: bool) -> None:
            (target if written else target.zero_()).index_add_(0, rows, grads.float())

        self.write(add)

    def collect(self) -> None:
        """Move what autograd left on the parameter into the flat buffer."""
        if (grad := self.param.grad) is not None:
            self.param.grad = None
            self.add_gradient(grad.to_dense())

    def write(self, add: Callable[[Tensor, bool], None]) -> None:
        """Have `add(main_grad, written)` add to the gradient, now or when deferred work is done."""
        if not (self.param.requires_grad and self.contributes):
            return
        if self.deferred is None:
            self._write(add)
        else:
            self.deferred.writes.append(lambda: self._write(add))

    def open_grad(self) -> Tensor:
        assert self.main_grad is not None, f"the gradient buffer of {self.spec.name} is not open"
        return self.main_grad

    def _write(self, add: Callable[[Tensor, bool], None]) -> None:
        add(self.open_grad(), self.written)
        self.written = True


def take_gradients(sharded_params: Iterable[ShardedParam]) -> dict[ShardedParam, Tensor]:
    """What autograd has left on the parameters, which it would otherwise add to."""
    grads: dict[ShardedParam, Tensor] = {}
    for sharded in sharded_params:
        for leaf in (sharded.param, sharded._sink):
            if leaf is not None and (grad := leaf.grad) is not None:
                leaf.grad = None
                if sharded.param.requires_grad and sharded.contributes:
                    grads[sharded] = grads[sharded] + grad if sharded in grads else grad
    return grads


def add_gradients(grads: Mapping[ShardedParam, Tensor]) -> None:
    """As `add_gradient` for each, in one launch: a block has up to eight biases and gains."""
    for written, apply in ((True, torch._foreach_add_), (False, torch._foreach_copy_)):
        if these := [sharded for sharded in grads if sharded.written == written]:
            apply([sharded.open_grad() for sharded in these], [grads[s] for s in these])
    for sharded in grads:
        sharded.written = True
