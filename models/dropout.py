"""Dropout for a user's layer, with masks that do not depend on the layout."""

import torch
from torch import Tensor, nn

from megazero.errors import UsageError
from megazero.models.context import BuildContext, ForwardContext
from megazero.sharding.randomness import derive, digest

DROPOUT = "megazero_dropout"  # In a graph node's metadata: the module that made the node.


def misplaced_dropout(path: str) -> UsageError:
    return UsageError(
        f"{path} needs whole rows, [this rank's tokens, width], for masks that no layout changes; "
        "apply it before the ColumnParallelLinear, or after the RowParallelLinear"
    )


class Dropout(nn.Module):
    """On [this rank's tokens, width]. A mask follows from the sample, the token and this module."""

    def __init__(self, build: BuildContext, p: float) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise UsageError(f"a Dropout's p must be from 0 to below 1, not {p}")
        self.p, self.kernels, self._path = p, build.kernels, "a Dropout"
        # A tensor, as an int would be a constant of the graph and compile each layer anew.
        self.site = nn.Buffer(torch.zeros((), dtype=torch.int32), persistent=False)

    def place(self, name: str) -> None:
        """`name` is this module's path in the whole model."""
        self.site.fill_(digest("dropout", name))
        self._path = name

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if not (context.training and self.p):
            return x
        batch = context.batch
        seeds = derive(derive(batch.seeds[:, None], self.site), batch.token_indices)
        own = context.parallel.own_tokens(seeds.flatten())
        if x.dim() != 2 or len(x) != len(own):
            raise misplaced_dropout(self._path)
        y = self.kernels.bias_dropout_add(x, None, None, self.p, own)
        if not torch.compiler.is_compiling() and y.grad_fn is not None:
            y.grad_fn.metadata[DROPOUT] = self._path  # type: ignore[index]
        return y
