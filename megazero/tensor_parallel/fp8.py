"""A parallel linear's three matmuls in FP8.

A block of scales runs along a matmul's sum, so each tensor is needed in two forms:

    y      = x      @ weight.T    plain x, plain weight
    grad x = grad y @ weight      plain grad y, transposed weight
    grad w = grad y.T @ x         transposed grad y, transposed x

One cast gives both, and forward keeps the transposed x in place of x. Only where a collective is
cut into pieces, or x must be gathered again, is each form cast when it is needed. Messages and sums
over ranks stay in the run's precision.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megazero.config.fp8 import Fp8Config
from megazero.distributed.work import Work
from megazero.kernels.fp8 import Quantized, quantize, scaled_matmul, scalings
from megazero.kernels.interface import Fp8Cast, Scaling
from megazero.kernels.matmul import write_wgrad
from megazero.sharding.parameter import ShardedParam
from megazero.tensor_parallel.context import TensorParallel
from megazero.tensor_parallel.overlap import gather_matmul, matmul_reduce

Kept = Tensor | Quantized  # For the weight's gradient: a tensor, or its transposed form.
_ROW_MULTIPLE = 16  # cuBLAS aligns the scales of a piece's rows.


@dataclass(frozen=True)
class _Weight:
    """In a matrix's place, for the pieces of a cut collective."""

    quantized: Quantized
    cast: Fp8Cast
    scaling: Scaling  # Of what it multiplies.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.quantized.values.shape[::-1]

    def multiply(self, left: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
        (plain,) = quantize(self.cast, left, self.scaling, True, False)
        return scaled_matmul(plain, self.quantized, out, bias)


class Fp8Matmuls:
    def __init__(
        self,
        parallel: TensorParallel,
        params: list[ShardedParam],
        config: Fp8Config,
        cast: Fp8Cast,
        *,
        weights_stay: bool = True,
    ) -> None:
        """`params` are the linear's weight, and its bias if it has one."""
        self._weights_stay = weights_stay  # Gathered, from forward to backward.
        self._parallel, self._params, self._cast = parallel, params, cast
        self._column, self._wgrad = params[0].spec.split_dim == 0, config.wgrad
        self._scaling, self._weight_scaling = scalings(config)

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool
    ) -> tuple[Tensor, Kept]:
        right = self._weight(weight, False, both=keep and self._weights_stay)
        if not self._column:
            y, reducing, kept = self._multiply_and_reduce(x, right, keep, cut=True)
            reducing.wait()
            return y, kept
        sliced = self._parallel.sequence_parallel  # Then only this rank's tokens are kept.
        y, kept = self._gather_and_multiply(x, right, bias, keep and not sliced)
        return y, x if sliced else kept

    def backward(self, grad: Tensor, x: Kept, weight: Tensor, biased: bool) -> Tensor:
        parallel, sharded = self._parallel, self._params[0]
        right = self._weight(weight, True)
        trained, deferred, grad = sharded.param.requires_grad, sharded.deferred, grad.detach()
        if biased:
            self._params[1].add_gradient(grad.sum(0, dtype=torch.float32))
        inputs: list[tuple[Kept, Work]] = []

        def fetch() -> None:
            if self._column and isinstance(x, Tensor):
                inputs.append(parallel.start_gather(x.detach()))
            else:
                inputs.append((x, Work()))

        def write(target: Tensor, written: bool) -> None:
            whole, gathering = inputs.pop()
            gathering.wait()
            self._write_wgrad(kept, whole, target, written)

        if trained and deferred is None:
            fetch()
        elif trained and deferred is not None:
            deferred.prefetches.append(fetch)
        if self._column:  # Unless it is put off, the weight's gradient hides the reduction.
            cut = deferred is not None or not trained
            grad_x, reducing, kept = self._multiply_and_reduce(grad, right, trained, cut=cut)
        else:
            (grad_x, kept), reducing = self._gather_and_multiply(grad, right, None, trained), Work()
        sharded.write(write)
        reducing.wait()
        return grad_x

    def _weight(self, weight: Tensor, transposed: bool, both: bool = False) -> _Weight:
        """With `both`, the same pass makes the other form for later."""
        casts = self._params[0].casts
        if transposed not in casts:
            forms = [False, True] if both and not casts else [transposed]
            made = quantize(self._cast, weight, self._weight_scaling, False in forms, True in forms)
            casts.update(zip(forms, made, strict=True))
        return _Weight(casts[transposed], self._cast, self._scaling)

    def _cuts(self, own_rows: int) -> bool:
        parallel = self._parallel
        return bool(parallel.rounds and parallel.sequence_parallel and not own_rows % _ROW_MULTIPLE)

    def _gather_and_multiply(
        self, x: Tensor, right: _Weight, bias: Tensor | None, keep: bool
    ) -> tuple[Tensor, Kept]:
        if self._cuts(len(x)):
            return gather_matmul(self._parallel, x, right, bias, keep=keep)
        return self._multiply(self._parallel.gather(x), right, bias, keep)

    def _multiply_and_reduce(
        self, x: Tensor, right: _Weight, keep: bool, *, cut: bool
    ) -> tuple[Tensor, Work, Kept]:
        if cut and self._cuts(len(x) // self._parallel.token_slices):
            return matmul_reduce(self._parallel, x, right), Work(), x
        partial, kept = self._multiply(x, right, None, keep)
        return *self._parallel.start_reduce(partial), kept

    def _multiply(
        self, x: Tensor, right: _Weight, bias: Tensor | None, keep: bool
    ) -> tuple[Tensor, Kept]:
        plain, *transposed = quantize(self._cast, x, self._scaling, True, keep and self._wgrad)
        y = scaled_matmul(plain, right.quantized, x.new_empty((len(x), right.shape[1])), bias)
        return y, transposed[0] if transposed else x

    def _write_wgrad(self, grad: Kept, x: Kept, target: Tensor, written: bool) -> None:
        if not self._wgrad:
            assert isinstance(grad, Tensor) and isinstance(x, Tensor)
            write_wgrad(grad.T, x.detach(), target, written)
            return
        left, right = (
            quantize(self._cast, each, self._scaling, False, True)[0]
            if isinstance(each, Tensor)
            else each
            for each in (grad, x)
        )
        if written:  # PyTorch's FP8 matmul cannot add to its output.
            target.add_(scaled_matmul(left, right, torch.empty_like(target)))
        else:
            scaled_matmul(left, right, target)


class Fp8Linear(torch.autograd.Function):
    """For eager mode. Compiled code keeps x itself, and backward casts it again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matmuls: Fp8Matmuls, keep: bool
    ) -> Tensor:
        y, kept = matmuls.forward(x, weight, bias, keep)
        ctx.matmuls, ctx.scaling = matmuls, None if isinstance(kept, Tensor) else kept.scaling
        ctx.save_for_backward(weight, *([kept] if isinstance(kept, Tensor) else kept[:2]))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        kept = Quantized(saved[0], saved[1], ctx.scaling) if ctx.scaling else saved[0]
        grad_x = ctx.matmuls.backward(grad, kept, weight, ctx.needs_input_grad[2])
        return grad_x, None, None, None, None
