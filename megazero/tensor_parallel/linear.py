"""Megatron's pair of linears: split by output, then by input, with one reduction between ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megazero.kernels.matmul import accumulate_wgrad, matmul
from megazero.sharding.spec import Constant, Normal, ParamSpec, Segment
from megazero.tensor_parallel.context import TensorParallel
from megazero.tensor_parallel.linear_function import ParallelLinear


class _Linear(ParallelLinear):
    def __init__(self, parallel: TensorParallel, weight: ParamSpec, bias: ParamSpec | None) -> None:
        super().__init__([parallel.declare(spec) for spec in (weight, bias) if spec])
        self.parallel = parallel
        self.weight = self.sharded_params[0].param
        self.bias = self.sharded_params[1].param if bias else None


class ColumnParallelLinear(_Linear):
    """Each rank computes some of the outputs, for all tokens."""

    def __init__(
        self,
        parallel: TensorParallel,
        name: str,
        inputs: int,
        outputs: Sequence[Segment],
        *,
        bias: bool,
        std: float,
    ) -> None:
        def spec(kind: str, shape: tuple[int, ...], init: Normal | Constant) -> ParamSpec:
            # Ranks that share a key/value head each use it for their own queries only.
            return ParamSpec(
                f"{name}.{kind}", shape, init, 0, tuple(outputs), partial_gradient=True
            )

        width = sum(segment.length for segment in outputs)
        super().__init__(
            parallel,
            spec("weight", (width, inputs), Normal(std)),
            spec("bias", (width,), Constant(0)) if bias else None,
        )

    def forward(self, x: Tensor, *, add_bias: bool = True) -> Tensor:
        rows = len(x) * self.parallel.token_slices
        return self.linear(x, self.weight, self.bias if add_bias else None, rows)

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return matmul(self.parallel.gather(x), weight.T, bias)

    def matmul_backward(self, grad: Tensor, x: Tensor, weight: Tensor, biased: bool) -> Tensor:
        # Each product hides one collective. Only this rank's tokens of x were kept.
        whole_x, gathering = self.parallel.start_gather(x)
        grad_x, reducing = self.parallel.start_reduce(matmul(grad, weight))
        gathering.wait()
        accumulate_wgrad(self.sharded_params[0], grad.T, whole_x)
        if biased:
            self.sharded_params[1].add_gradient(grad.sum(0, dtype=torch.float32))
        reducing.wait()
        return grad_x


class RowParallelLinear(_Linear):
    """Each rank has some of the inputs. The caller adds the bias, fused with what follows."""

    def __init__(
        self,
        parallel: TensorParallel,
        name: str,
        inputs: Segment,
        outputs: int,
        *,
        bias: bool,
        std: float,
    ) -> None:
        bias_spec = ParamSpec(
            f"{name}.bias", (outputs,), Constant(0), partial_gradient=parallel.sequence_parallel
        )
        super().__init__(
            parallel,
            ParamSpec(f"{name}.weight", (outputs, inputs.length), Normal(std), 1, (inputs,)),
            bias_spec if bias else None,
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x, self.weight, None, len(x) // self.parallel.token_slices)

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.parallel.reduce(matmul(x, weight.T))

    def matmul_backward(self, grad: Tensor, x: Tensor, weight: Tensor, biased: bool) -> Tensor:
        grad = self.parallel.gather(grad)
        accumulate_wgrad(self.sharded_params[0], grad.T, x)
        return matmul(grad, weight)
