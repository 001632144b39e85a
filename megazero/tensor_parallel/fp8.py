"""A parallel linear's three matmuls in FP8.

A block of scales runs along a matmul's sum, so each tensor is needed in two forms:

    y      = x      @ weight.T    plain x, plain weight
    grad x = grad y @ weight      plain grad y, transposed weight
    grad w = grad y.T @ x         transposed grad y, transposed x

One cast gives both, and forward keeps the transposed x in place of x. With sequence parallelism a
rank casts only its own tokens, and the gathers carry FP8. Sums over ranks stay in the run's
precision.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megazero.config.fp8 import Fp8Config
from megazero.distributed.work import Work
from megazero.kernels import fp8
from megazero.kernels.fp8 import Quantized, quantize, scaled_matmul, scalings
from megazero.kernels.interface import Fp8Cast, Scaling
from megazero.kernels.matmul import write_wgrad
from megazero.sharding.parameter import ShardedParam
from megazero.tensor_parallel.context import TensorParallel
from megazero.tensor_parallel.overlap import matmul_in_rounds, matmul_reduce_scatter, start_rounds

Kept = Tensor | Quantized  # For the weight's gradient: a tensor, or its transposed form.
Arriving = Callable[[], Kept]  # Waits for all tokens of one.


class Forms(NamedTuple):
    """An activation or a gradient, cast."""

    plain: Quantized
    kept: Kept  # Meaningless if no weight gradient was asked for.
    dtype: torch.dtype  # Of its products.


@dataclass(frozen=True)
class _Weight:
    """In a matrix's place, for the pieces of a cut collective. They are bytes of FP8."""

    quantized: Quantized
    scales: Tensor  # Of all the tokens that it multiplies.
    scaling: Scaling
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.quantized.values.shape[::-1]

    def multiply(self, left: Tensor, rows: slice, bias: Tensor | None, out: Tensor) -> None:
        scales = fp8.scales_of_rows(self.scales, self.scaling, rows)
        scaled_matmul(
            Quantized(left.view(fp8.E4M3), scales, self.scaling), self.quantized, out, bias
        )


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
        self._parallel, self.sharded_params, self._cast = parallel, params, cast
        self._column, self._wgrad = params[0].spec.split_dim == 0, config.wgrad
        self.scaling, self._weight_scaling = scalings(config)

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool
    ) -> tuple[Tensor, Kept]:
        if not self._column:
            return self.reducing_forward(self._forms(x, keep), weight, keep)
        right = self._weight(weight, False, both=keep and self._weights_stay)
        if self._sends_fp8(len(x)):
            own = self._forms(x, keep)
            return self._start_gather_and_multiply(own, right, bias)(), own.kept
        sliced = self._parallel.token_slices > 1  # Then only this rank's tokens are kept.
        whole = self._forms(self._parallel.gather(x), keep and not sliced)
        return _multiply(whole, right, bias), x if sliced else whole.kept

    def reducing_forward(self, x: Forms, weight: Tensor, keep: bool) -> tuple[Tensor, Kept]:
        """A row-parallel linear's."""
        right = self._weight(weight, False, both=keep and self._weights_stay)
        y, reducing = self._multiply_and_reduce(x, right, cut=True)
        reducing.wait()
        return y, x.kept

    def backward(self, grad: Tensor, x: Kept, weight: Tensor, biased: bool) -> Tensor:
        grad, trained = grad.detach(), self.sharded_params[0].param.requires_grad
        if biased:
            self.sharded_params[1].add_gradient(grad.sum(0, dtype=torch.float32))
        if self._column:
            return self.column_backward(self._forms(grad, trained), x, weight)
        right = self._weight(weight, True)
        if self._sends_fp8(len(grad)):
            own = self._forms(grad, trained)
            multiply = self._start_gather_and_multiply(own, right, None)
            # The other form follows on the wire, while the first is multiplied.
            arriving = self._start_gather(own.kept) if trained else lambda: own.kept
            grad_x, kept = multiply(), arriving()
        else:
            whole = self._forms(self._parallel.gather(grad), trained)
            grad_x, kept = _multiply(whole, right, None), whole.kept
        self.sharded_params[0].write(lambda *target: self._write_wgrad(kept, x, *target))
        return grad_x

    def column_backward(self, grad: Forms, x: Kept, weight: Tensor) -> Tensor:
        sharded, inputs, kept = self.sharded_params[0], [], grad.kept
        trained, deferred = sharded.param.requires_grad, sharded.deferred

        def fetch() -> None:
            inputs.append(self._start_gather(x))

        if trained and deferred is None:
            fetch()
        elif trained and deferred is not None:
            deferred.prefetches.append(fetch)
        # Unless it is put off, the weight's gradient hides the reduction.
        cut = deferred is not None or not trained
        grad_x, reducing = self._multiply_and_reduce(grad, self._weight(weight, True), cut=cut)
        sharded.write(lambda *target: self._write_wgrad(kept, inputs.pop()(), *target))
        reducing.wait()
        return grad_x

    def _weight(self, weight: Tensor, transposed: bool, both: bool = False) -> Quantized:
        """With `both`, the same pass makes the other form for later."""
        casts = self.sharded_params[0].casts
        if transposed not in casts:
            forms = [False, True] if both and not casts else [transposed]
            made = quantize(self._cast, weight, self._weight_scaling, False in forms, True in forms)
            casts.update(zip(forms, made, strict=True))
        return casts[transposed]

    def _forms(self, x: Tensor, keep: bool) -> Forms:
        plain, *transposed = quantize(self._cast, x, self.scaling, True, keep and self._wgrad)
        return Forms(plain, transposed[0] if transposed else x, x.dtype)

    def _sends_fp8(self, own_rows: int) -> bool:
        """Only if no tile has tokens of two ranks."""
        return self._parallel.token_slices > 1 and not own_rows % fp8.TILE

    def _start_gather(self, own: Kept) -> Arriving:
        parallel = self._parallel
        if parallel.token_slices == 1:
            return lambda: own
        if isinstance(own, Tensor) and self._wgrad and self._sends_fp8(len(own)):
            (own,) = quantize(self._cast, own, self.scaling, False, True)
        parts = [own.detach()] if isinstance(own, Tensor) else [_bytes(own)[None], own.scales[None]]
        started = [parallel.start_gather(part) for part in parts]

        def finish() -> Kept:
            for _, gathering in started:
                gathering.wait()
            values, *scales = (gathered for gathered, _ in started)
            return fp8.side_by_side(values, scales[0], self.scaling) if scales else values

        return finish

    def _start_gather_and_multiply(
        self, own: Forms, right: Quantized, bias: Tensor | None
    ) -> Callable[[], Tensor]:
        """Starts the messages. The result multiplies, and waits for them as it goes."""
        parallel, values, dtype = self._parallel, _bytes(own.plain), own.dtype
        scales = fp8.stacked_scales(parallel.gather(own.plain.scales[None]), self.scaling)
        weight = _Weight(right, scales, self.scaling, dtype)
        if parallel.rounds:
            gathered, arrivals = start_rounds(parallel, values)
            return lambda: matmul_in_rounds(parallel, values, gathered, arrivals, weight, bias)
        gathered, gathering = parallel.start_gather(values)

        def multiply() -> Tensor:
            gathering.wait()
            y = gathered.new_empty((len(gathered), weight.shape[1]), dtype=dtype)
            weight.multiply(gathered, slice(0, len(y)), bias, y)
            return y

        return multiply

    def _multiply_and_reduce(self, x: Forms, right: Quantized, *, cut: bool) -> tuple[Tensor, Work]:
        parallel, values = self._parallel, _bytes(x.plain)
        if cut and parallel.rounds and self._sends_fp8(len(values) // parallel.token_slices):
            weight = _Weight(right, x.plain.scales, self.scaling, x.dtype)
            return matmul_reduce_scatter(parallel, values, weight), Work()
        return parallel.start_reduce(_multiply(x, right, None))

    def _write_wgrad(self, grad: Kept, x: Kept, target: Tensor, written: bool) -> None:
        if not self._wgrad:
            assert isinstance(grad, Tensor) and isinstance(x, Tensor)
            write_wgrad(grad.T, x.detach(), target, written)
            return
        left, right = (
            quantize(self._cast, each, self.scaling, False, True)[0]
            if isinstance(each, Tensor)
            else each
            for each in (grad, x)
        )
        if written:  # PyTorch's FP8 matmul cannot add to its output.
            target.add_(scaled_matmul(left, right, torch.empty_like(target)))
        else:
            scaled_matmul(left, right, target)


def _bytes(x: Quantized) -> Tensor:
    return x.values.view(torch.uint8)


def _multiply(x: Forms, right: Quantized, bias: Tensor | None) -> Tensor:
    left = x.plain.values
    out = left.new_empty((len(left), len(right.values)), dtype=x.dtype)
    return scaled_matmul(x.plain, right, out, bias)


def save(ctx: Any, *values: Kept) -> None:
    """`save_for_backward`, which takes only tensors."""
    ctx.scalings = [None if isinstance(x, Tensor) else x.scaling for x in values]
    ctx.save_for_backward(
        *(part for x in values for part in ([x] if isinstance(x, Tensor) else x[:2]))
    )


def restore(ctx: Any) -> list[Any]:
    saved = iter(ctx.saved_tensors)
    return [Quantized(next(saved), next(saved), x) if x else next(saved) for x in ctx.scalings]


class Fp8Linear(torch.autograd.Function):
    """For eager mode. Compiled code keeps x itself, and backward casts it again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any, keep: bool
    ) -> Tensor:
        y, kept = layer.fp8.forward(x, weight, bias, keep)
        ctx.layer = layer
        save(ctx, weight, kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, kept = restore(ctx)
        grad_x = ctx.layer.fp8.backward(grad, kept, weight, ctx.needs_input_grad[2])
        return grad_x, None, None, None, None
