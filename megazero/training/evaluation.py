"""The loss on held-out data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from megazero.training.data_loaders import DataLoaders, HeldOut
from megazero.training.trainer import Trainer


@dataclass(frozen=True)
class Losses:
    overall: float  # The mean over the tokens of all datasets.
    by_dataset: dict[str, float]  # Empty where they were blended.


class Interrupted(Exception):
    """A rank was asked to stop. All ranks raise it together."""


def evaluate(
    trainer: Trainer,
    loaders: DataLoaders,
    sets: Sequence[HeldOut],
    first: int = 0,
    must_stop: Callable[[], bool] = lambda: False,
) -> Losses | None:
    """Collective. Each of `sets` that is not read whole is read from sample `first` on."""
    sums = {data.name: _sums(trainer, loaders, data, first, must_stop) for data in sets}
    if not sums:
        return None
    loss, tokens = map(sum, zip(*sums.values(), strict=True))
    each = {name: own / max(count, 1) for name, (own, count) in sums.items() if name is not None}
    return Losses(loss / max(tokens, 1), each)


def _sums(
    trainer: Trainer, loaders: DataLoaders, data: HeldOut, first: int, must_stop: Callable[[], bool]
) -> tuple[float, float]:
    """Of the losses, and of the tokens."""
    loss = tokens = 0.0
    with loaders.evaluation(data, first) as steps:
        for batches in steps:
            # Summed batch by batch, so that a signal need not wait for a long evaluation.
            shares = trainer.engine.evaluate(batches)
            totals = torch.cat([shares, shares.new_full((1,), must_stop())])
            trainer.topology.world.all_reduce(totals)
            own, count, stopping = totals.tolist()
            if stopping:
                raise Interrupted
            loss, tokens = loss + own, tokens + count
    return loss, tokens
