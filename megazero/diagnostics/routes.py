"""Tells a near tie in a router from a fault, for `verify`.

Where two experts' scores differ only by rounding, a layout may rightly choose the other one, and
its gradients then differ by far more than rounding. So the runs that follow one process's take its
choice wherever their scores agree with its scores, and from those they would have chosen as it did.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from megazero.distributed.group import Group
from megazero.models.context import ForwardContext
from megazero.models.router import TopK
from megazero.pipeline.layers import Layer


class Routes:
    def __init__(self) -> None:
        # By chooser and sample's seed: [seq, experts] scores, and [seq, k] choices.
        self._first: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        self._ties = 0
        self._faults: list[str] = []

    def watch(self, layers: Iterable[Layer], tolerance: float) -> None:
        """The first layers that are watched must see whole samples, and become the reference."""
        hook = partial(self._follow, tolerance) if self._first else self._record
        for layer in layers:
            for path, module in layer.module.named_modules(prefix=layer.name):
                if isinstance(module, TopK):
                    module.register_forward_hook(partial(hook, path))

    def take_findings(self, world: Group) -> tuple[int, list[str]]:
        """Collective. Since the last call: the near ties of all ranks, and this rank's faults."""
        ties, faults, self._ties, self._faults = self._ties, self._faults, 0, []
        return sum(world.all_gather_object(ties)), faults

    def _record(
        self, path: str, _: nn.Module, inputs: tuple[Tensor, ForwardContext], choices: Tensor
    ) -> None:
        scores, context = inputs
        seeds = context.batch.seeds.tolist()
        samples = zip(scores.cpu().chunk(len(seeds)), choices.cpu().chunk(len(seeds)), strict=True)
        self._first |= zip(((path, seed) for seed in seeds), samples, strict=True)

    def _follow(
        self,
        tolerance: float,
        path: str,
        chooser: nn.Module,
        inputs: tuple[Tensor, ForwardContext],
        choices: Tensor,
    ) -> Tensor:
        scores, context = inputs
        samples = [self._first.get((path, seed)) for seed in context.batch.seeds.tolist()]
        known = next(filter(None, samples), None)
        if known is None:  # Rows of padding, which fill up a step.
            return choices
        places = context.batch.token_indices[0].cpu().clamp(max=len(known[0]) - 1)
        their_scores, theirs = (
            context.parallel.own_tokens(torch.stack(each)[:, places].flatten(0, 1)).to(
                scores.device
            )
            for each in zip(*(sample or known for sample in samples), strict=True)
        )
        differs = _differ(choices, theirs) & context.counted_tokens(masked=False).bool()
        error = (scores - their_scores).norm(dim=1) / their_scores.norm(dim=1).clamp(min=1e-3)
        # One token's rounding exceeds that of a whole gradient, which averages over many.
        near = error <= 10 * tolerance
        near &= ~_differ(chooser.forward(their_scores, context), theirs)
        self._ties += int((differs & near).sum()) * context.owns_tokens
        if (differs & ~near).any():
            self._faults.append(
                f"{path.rpartition('.')[0]} chooses other experts than one process, from scores "
                f"that differ by {float(error[differs].max()):.1e}, which is no near tie"
            )
        return torch.where((differs & near)[:, None], theirs, choices)


def _differ(choices: Tensor, others: Tensor) -> Tensor:
    return (choices.sort().values != others.sort().values).any(1)
