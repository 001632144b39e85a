"""LoRA (Hu et al., 2021) on a parallel linear: y += alpha / rank * dropout(x) @ A.T @ B.T.

In a column-parallel linear every rank holds A [rank, in], and its own rows of B [out, rank]. In a
row-parallel one it holds its own columns of A, and all of B. The term joins the linear's own
result before the sum over ranks, so an adapter needs no collective. The matrix that all ranks
hold then has a partial gradient, which is summed once per step.

As in PEFT, each of the matrices that a linear fuses, such as q, k and v, has an A and a dropout
mask of its own. Their As are stacked in one parameter, and so are their Bs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megazero.kernels.dropout import dropped
from megazero.kernels.matmul import write_wgrad
from megazero.sharding.randomness import digest, mix
from megazero.sharding.spec import Constant, ParamSpec, Uniform
from megazero.tensor_parallel.context import TensorParallel

_ALL = slice(None)


class _Part(NamedTuple):
    """One adapted matrix, on this rank."""

    ranks: slice  # Its rows of A.
    rows: slice  # Its rows of B.
    outputs: slice  # Its columns of the linear's result.
    site: int  # Makes its dropout masks unlike any other's.


class _Input(NamedTuple):
    ranks: slice  # The rows of A that read it.
    values: Tensor
    dropped: Tensor | None


class Adapter(nn.Module):
    """Its linear calls it with all tokens, and without a graph."""

    def __init__(
        self,
        parallel: TensorParallel,
        name: str,
        weight: ParamSpec,
        segments: Sequence[int] | None,
        *,
        rank: int,
        alpha: float,
        dropout: float,
    ) -> None:
        """`segments` are those of `weight` to adapt, each apart. None adapts it as one matrix."""
        super().__init__()
        (outputs, inputs), group, column = weight.shape, parallel.group, weight.split_dim == 0
        chosen = tuple(weight.segments[n] for n in segments) if segments else weight.segments
        height = sum(segment.length for segment in chosen) if column else outputs
        stacked, init = rank * len(segments or [0]), Uniform(inputs**-0.5)
        a = ParamSpec("", (stacked, inputs), init, None if column else 1, partial_gradient=True)
        b = ParamSpec(
            "", (height, rank), Constant(0), 0 if column else None, chosen, partial_gradient=True
        )
        self._a, self._b = parallel.declare(a), parallel.declare(b)
        self.A, self.B = self._a.param, self._b.param
        self._scale, self._dropout = alpha / rank, dropout
        self._first_input = 0 if column else group.rank * self.A.shape[1]

        def local(spec: ParamSpec, number: int) -> slice:
            own = spec.tp_slices(group.rank, group.size)[number]
            return slice(own.local_start, own.local_start + own.length)

        self._parts = [
            _Part(slice(n * rank, (n + 1) * rank), local(b, n), local(weight, s), digest(name, s))
            for n, s in enumerate(segments or ())
        ] or [_Part(_ALL, _ALL, _ALL, digest(name))]

    def add_output(self, y: Tensor, x: Tensor, seeds: Tensor | None) -> Tensor:
        """Add the term to the linear's result. `seeds` has one for each token, or is None."""
        hidden, b = self._hidden(self._inputs(x, seeds), seeds), self.B.detach()
        for part in self._parts:
            y[:, part.outputs].addmm_(hidden[:, part.ranks], b[part.rows].T)
        return y

    def add_gradients(self, grad_x: Tensor, grad: Tensor, x: Tensor, seeds: Tensor | None) -> None:
        """Add to `grad_x`, and to the gradients of A and B. Forward kept nothing for this."""
        a, b, inputs = self.A.detach(), self.B.detach(), self._inputs(x, seeds)
        grad_a, grad_b = (m.new_empty(m.shape, dtype=torch.float32) for m in (a, b))
        hidden = self._hidden(inputs, seeds)
        for part in self._parts:
            write_wgrad(grad[:, part.outputs].T, hidden[:, part.ranks], grad_b[part.rows], False)
        pieces = [grad[:, part.outputs] @ b[part.rows] for part in self._parts]
        grad_hidden = self._scaled(pieces, seeds)
        for ranks, values, gone in inputs:
            write_wgrad(grad_hidden[:, ranks].T, values, grad_a[ranks], False)
            if gone is None:
                grad_x.addmm_(grad_hidden[:, ranks], a[ranks])
            else:
                grad_x.add_((grad_hidden[:, ranks] @ a[ranks]).masked_fill_(gone, 0))
        self._a.add_gradient(grad_a)
        self._b.add_gradient(grad_b)

    def _inputs(self, x: Tensor, seeds: Tensor | None) -> list[_Input]:
        """Without dropout, all the As read one."""
        if seeds is None:
            return [_Input(_ALL, x, None)]
        inputs = []
        for part in self._parts:
            gone = dropped(mix(seeds + part.site), x.shape[1], self._dropout, self._first_input)
            inputs.append(_Input(part.ranks, x.masked_fill(gone, 0), gone))
        return inputs

    def _hidden(self, inputs: Sequence[_Input], seeds: Tensor | None) -> Tensor:
        a = self.A.detach()
        return self._scaled([values @ a[ranks].T for ranks, values, _ in inputs], seeds)

    def _scaled(self, pieces: list[Tensor], seeds: Tensor | None) -> Tensor:
        """Side by side. The factors go here, on the narrowest tensor."""
        joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)
        return joined.mul_(self._scale if seeds is None else self._scale / (1 - self._dropout))
