"""Dropout for a user's layer, with masks that do not depend on the layout."""

import torch
from torch import Tensor, nn

from megazero.errors import UsageError
from megazero.models.context import BuildContext, Context
from megazero.sharding.randomness import derive, digest


class Dropout(nn.Module):
    """On [this rank's tokens, width]. A mask follows from the sample, the token and this module."""

    def __init__(self, build: BuildContext, p: float) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise UsageError(f"a Dropout's p must be from 0 to below 1, not {p}")
        self.p, self.kernels = p, build.kernels
        # A tensor, as an int would be a constant of the graph and compile each layer anew.
        self.site = nn.Buffer(torch.zeros((), dtype=torch.int32), persistent=False)

    def place(self, name: str) -> None:
        """`name` is this module's path in the whole model."""
        self.site.fill_(digest("dropout", name))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if not (context.training and self.p):
            return x
        batch = context.batch
        seeds = derive(derive(batch.seeds[:, None], self.site), batch.indices)
        own = context.parallel.own_tokens(seeds.flatten())
        return self.kernels.bias_dropout_add(x, None, None, self.p, own)
