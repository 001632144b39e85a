"""Megatron's pair of linears: split by output, then by input, with one reduction between ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megazero.distributed.work import Work
from megazero.kernels import bias as biases
from megazero.kernels.matmul import accumulate_wgrad, matmul, write_wgrad
from megazero.sharding.parameter import DeferredGradients
from megazero.sharding.spec import Constant, Normal, ParamSpec, Segment
from megazero.tensor_parallel.context import Build, TensorParallel
from megazero.tensor_parallel.linear_function import AccumulatingLinear, ParallelLinear
from megazero.tensor_parallel.overlap import gather_matmul, matmul_reduce


class _Linear(ParallelLinear):
    def __init__(self, parallel: TensorParallel, weight: ParamSpec, bias: ParamSpec | None) -> None:
        super().__init__([parallel.declare(spec) for spec in (weight, bias) if spec])
        self.parallel = parallel
        self.weight = self.sharded_params[0].param
        self._bias = self.sharded_params[1] if bias else None
        self.bias = self._bias.param if self._bias else None

    def bias_operand(self) -> Tensor | None:
        """For the kernel that adds the bias, or only computes its gradient, in our place."""
        return self._bias.operand() if self._bias else None


class ColumnParallelLinear(_Linear):
    """[this rank's tokens, in_features] -> [all tokens, this rank's share of out_features].

    Matrices that are fused, such as q, k and v, are given as Segments, and each is split.
    """

    splits_output = True

    def __init__(
        self,
        build: Build,
        in_features: int,
        out_features: int | Sequence[Segment],
        *,
        bias: bool = False,
        std: float | None = None,
    ) -> None:
        segments = (Segment("", out_features),) if isinstance(out_features, int) else out_features

        def spec(shape: tuple[int, ...], init: Normal | Constant) -> ParamSpec:
            # Ranks that share a key/value head each use it for their own queries only.
            return ParamSpec("", shape, init, 0, tuple(segments), partial_gradient=True)

        width = sum(segment.length for segment in segments)
        super().__init__(
            build.parallel,
            spec((width, in_features), Normal(build.init_std if std is None else std)),
            spec((width,), Constant(0)) if bias else None,
        )
        group = self.parallel.group
        own = self.sharded_params[0].spec.tp_slices(group.rank, group.size)
        self.local_sizes = [tp_slice.length for tp_slice in own]  # Of each segment, on this rank.

    def forward(
        self,
        x: Tensor,
        *,
        add_bias: bool = True,
        bias_gradient: bool = True,
        seeds: Tensor | None = None,
    ) -> Tensor:
        """What is switched off is the caller's to do, fused with what follows."""
        bias: Tensor | None = self.bias if add_bias else None
        if bias is not None and not bias_gradient:
            bias = bias.detach()
        return self.linear(x, self.weight, bias, x.shape[0] * self.parallel.token_slices, seeds)

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, seeds: Tensor | None
    ) -> Tensor:
        y, gathered = gather_matmul(self.parallel, x, weight.T, bias, keep=self.lora is not None)
        return y if self.lora is None else self.lora.add_output(y, gathered, seeds)

    def matmul_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, biased: bool, seeds: Tensor | None
    ) -> Tensor:
        """Only this rank's tokens of x were kept, so the weight's gradient gathers them again."""
        parallel, sharded = self.parallel, self.sharded_params[0]
        if biased:
            self.sharded_params[1].add_gradient(grad.sum(0, dtype=torch.float32))
        if self.lora is not None:
            gathered, gathering = parallel.start_gather(x)
            partial = matmul(grad, weight)
            gathering.wait()
            self.lora.add_gradients(partial, grad, gathered, seeds)
            return parallel.reduce(partial)
        if not self.weight.requires_grad:
            return matmul_reduce(parallel, grad, weight)
        if sharded.deferred is not None:
            self._defer_wgrad(sharded.deferred, grad.detach(), x.detach())
            return matmul_reduce(parallel, grad, weight)
        if parallel.group.size == 1:
            accumulate_wgrad(sharded, grad.T, x)
            return matmul(grad, weight)
        # Each matmul hides one collective.
        gathered, gathering = parallel.start_gather(x)
        grad_x, reducing = parallel.start_reduce(matmul(grad, weight))
        gathering.wait()
        accumulate_wgrad(sharded, grad.T, gathered)
        reducing.wait()
        return grad_x

    def _defer_wgrad(self, deferred: DeferredGradients, grad: Tensor, x: Tensor) -> None:
        """The gather is put off too, to run beside the row-parallel linear's weight gradient."""
        started: list[tuple[Tensor, Work]] = []

        def write(target: Tensor, written: bool) -> None:
            gathered, gathering = started.pop()
            gathering.wait()
            write_wgrad(grad.T, gathered, target, written)

        deferred.prefetches.append(lambda: started.append(self.parallel.start_gather(x)))
        self.sharded_params[0].write(write)


class RowParallelLinear(_Linear):
    """[all tokens, this rank's share of in_features] -> [this rank's tokens, out_features]."""

    splits_output = False

    def __init__(
        self,
        build: Build,
        in_features: int,
        out_features: int,
        *,
        bias: bool = False,
        std: float | None = None,
    ) -> None:
        parallel, init = build.parallel, Normal(build.init_std if std is None else std)
        partial = parallel.sequence_parallel
        super().__init__(
            parallel,
            ParamSpec("", (out_features, in_features), init, 1),
            ParamSpec("", (out_features,), Constant(0), partial_gradient=partial) if bias else None,
        )

    def forward(
        self,
        x: Tensor,
        *,
        add_bias: bool = True,
        add_to: Tensor | None = None,
        seeds: Tensor | None = None,
    ) -> Tensor:
        """On one rank and in eager mode, the result may be added to `add_to` in place."""
        if add_to is not None:
            y = AccumulatingLinear.apply(add_to, x, self.weight, self, seeds)
        else:
            y = self.linear(x, self.weight, None, x.shape[0] // self.parallel.token_slices, seeds)
        return biases.add_bias(y, self.bias_operand()) if add_bias else y

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, seeds: Tensor | None
    ) -> Tensor:
        if self.lora is None:
            return matmul_reduce(self.parallel, x, weight.T)
        return self.parallel.reduce(self.lora.add_output(matmul(x, weight.T), x, seeds))

    def matmul_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, biased: bool, seeds: Tensor | None
    ) -> Tensor:
        grad_x, gathered = gather_matmul(self.parallel, grad, weight)
        if self.lora is not None:
            self.lora.add_gradients(grad_x, gathered, x, seeds)
        accumulate_wgrad(self.sharded_params[0], gathered.T, x)
        return grad_x


class ReplicatedLinear(_Linear):
    """[this rank's tokens, in] -> [the same, out], for a matrix too small to split."""

    splits_output = None

    def __init__(self, build: Build, in_features: int, out_features: int) -> None:
        shape, partial = (out_features, in_features), build.parallel.sequence_parallel
        weight = ParamSpec("", shape, Normal(build.init_std), partial_gradient=partial)
        super().__init__(build.parallel, weight, None)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x, self.weight, None, x.shape[0], None)

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, seeds: Tensor | None
    ) -> Tensor:
        return matmul(x, weight.T)

    def matmul_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, biased: bool, seeds: Tensor | None
    ) -> Tensor:
        accumulate_wgrad(self.sharded_params[0], grad.T, x)
        return matmul(grad, weight)
