"""What every stage knows about a micro-batch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megazero.kernels.documents import move_starts

_FIXED = ("tokens", "labels", "loss_mask", "positions", "seeds")
OWN_KEYS = (*_FIXED, "document_starts", "token_indices")


@dataclass(frozen=True, eq=False)
class MicroBatch(Mapping[str, Tensor]):
    """As a mapping it has these fields, `token_indices`, and a user's dataset's own keys."""

    tokens: Tensor  # int64 [batch, seq]
    labels: Tensor  # int64 [batch, seq]
    loss_mask: Tensor  # fp32 [batch, seq]: 1 where the label counts
    positions: Tensor  # int64 [batch, seq]: they may restart with each document
    seeds: Tensor  # int32 [batch]: a hash of the run's seed and the sample's number in the run
    document_starts: Tensor | None = None  # int32 [batch, seq]: the first key that a query sees
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # [batch, ...] each
    # int64 [count]: all tokens with a loss are among these, and the output layer skips the others.
    scored: Tensor | None = None
    padding: Tensor | None = None  # bool [batch, seq]: where there is no token. None: nowhere.
    # With context parallelism, seq above counts this rank's tokens. These say where they lie.
    places: Tensor | None = None  # int32 [seq]
    whole_starts: Tensor | None = None  # `document_starts` of whole samples

    @property
    def token_indices(self) -> Tensor:
        """int32 [batch, seq]: each token's place in its sample."""
        shape, device = self.tokens.shape, self.tokens.device
        if self.places is not None:
            return self.places.expand(shape)
        return torch.arange(shape[1], dtype=torch.int32, device=device).expand(shape)

    def __getitem__(self, key: str) -> Tensor:
        value = getattr(self, key) if key in OWN_KEYS else self.extras.get(key)
        if value is None:
            raise KeyError(f"the batch has no {key}; it has {', '.join(self)}")
        return value

    def __iter__(self) -> Iterator[str]:
        packed = () if self.document_starts is None else ("document_starts",)
        return iter((*_FIXED, *packed, "token_indices", *self.extras))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def to(self, device: torch.device) -> "MicroBatch":
        return self._map(
            lambda x: x.to(device, non_blocking=True), lambda x: move_starts(x, device)
        )

    def pin_memory(self) -> "MicroBatch":
        return self._map(Tensor.pin_memory, Tensor.pin_memory)

    def _map(
        self, move: Callable[[Tensor], Tensor], move_documents: Callable[[Tensor], Tensor]
    ) -> "MicroBatch":
        moved = {
            name: (move_documents if name.endswith("_starts") else move)(value)
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return MicroBatch(**moved, extras={name: move(x) for name, x in self.extras.items()})
