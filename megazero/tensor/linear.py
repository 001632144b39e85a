"""Megatron's pair of linears: split by output, then by input, with one reduction between ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megazero.kernels.matmul import add_product, multiply
from megazero.sharding.spec import Constant, Normal, ParamSpec, Segment
from megazero.tensor.context import TensorParallel
from megazero.tensor.product import ParallelProduct


class _Linear(ParallelProduct):
    def __init__(self, parallel: TensorParallel, weight: ParamSpec, bias: ParamSpec | None) -> None:
        super().__init__([parallel.declare(spec) for spec in (weight, bias) if spec])
        self.parallel = parallel
        self.weight = self.slots[0].param
        self.bias = self.slots[1].param if bias else None


class ColumnLinear(_Linear):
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
        return self.product(x, self.weight, self.bias if add_bias else None, rows)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return multiply(self.parallel.gather(x), weight.T, bias)

    def multiply_backward(self, grad: Tensor, x: Tensor, weight: Tensor, biased: bool) -> Tensor:
        # Each product hides one collective. Only this rank's tokens of x were kept.
        whole_x, gathering = self.parallel.start_gather(x)
        grad_x, reducing = self.parallel.start_reduce(multiply(grad, weight))
        gathering.wait()
        add_product(self.slots[0], grad.T, whole_x)
        if biased:
            self.slots[1].add_gradient(grad.sum(0, dtype=torch.float32))
        reducing.wait()
        return grad_x


class RowLinear(_Linear):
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
        return self.product(x, self.weight, None, len(x) // self.parallel.token_slices)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.parallel.reduce(multiply(x, weight.T))

    def multiply_backward(self, grad: Tensor, x: Tensor, weight: Tensor, biased: bool) -> Tensor:
        grad = self.parallel.gather(grad)
        add_product(self.slots[0], grad.T, x)
        return multiply(grad, weight)
