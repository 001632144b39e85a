"""How any layer adds a loss or a metric.

Both take a value for each token, and are averaged over the global batch's unmasked tokens, as the
language-model loss is. So neither depends on the micro-batch size or on the layout.
"""

from torch import Tensor, nn

from megazero.errors import UsageError
from megazero.models.context import ForwardContext
from megazero.pipeline.layers import LOSS, TokenValues


class AuxLoss(nn.Module):
    """Adds `weight` times the mean to the loss that is differentiated, and reports the mean.

    The means of all modules with the same name are added up in the report.
    """

    _masked = True

    def __init__(self, name: str, weight: float = 1.0) -> None:
        super().__init__()
        if not isinstance(name, str) or name in ("", LOSS):
            raise UsageError(f"a loss or a metric needs a name other than {name!r}")
        self.name, self.weight = name, weight

    def forward(self, values: Tensor, context: ForwardContext) -> None:
        """`values` are [this rank's tokens], or a scalar that does not depend on the tokens."""
        tokens = context.batch.tokens.numel() // context.parallel.token_slices
        if values.shape not in ((), (tokens,)):
            raise UsageError(
                f"{self.name} needs a value for each of this rank's {tokens} tokens, not a "
                f"tensor of shape {tuple(values.shape)}"
            )
        context.reported.append(TokenValues(self.name, values.float(), self.weight, self._masked))


class UnmaskedLoss(AuxLoss):
    """Averaged over all tokens but padding: a prompt has no loss, but it does load the experts."""

    _masked = False


class Metric(AuxLoss):
    """Only reports the mean."""

    def __init__(self, name: str) -> None:
        super().__init__(name, weight=0.0)

    def forward(self, values: Tensor, context: ForwardContext) -> None:
        super().forward(values.detach(), context)
