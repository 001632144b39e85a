"""Brings a rank the keys and values that its queries see, and takes their gradients back.

Tensors here are [tokens, batch, heads, size]. Gradients are summed over the ranks in fp32.
"""

from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from megazero.context_parallel.context import Arriving, ContextParallel, by_rank, in_sample_order
from megazero.context_parallel.zigzag import pieces


class KeyExchange(Protocol):
    def start_fetch(self, own: Tensor) -> Arriving[Tensor]:
        """From this rank's tokens to the fetched ones, in the sample's order."""

    def start_return(self, grad: Tensor) -> Arriving[Tensor]:
        """From this rank's gradient of the fetched tokens to everyone's of its own."""

    def row_of(self, place: int) -> int:
        """Where a token of the sample lies among the fetched."""


class AllGather:
    def __init__(self, parallel: ContextParallel) -> None:
        self._parallel, self._group = parallel, parallel.group

    def start_fetch(self, own: Tensor) -> Arriving[Tensor]:
        everyone = own.new_empty((self._group.size, *own.shape))
        work = self._group.start_all_gather(everyone, own)
        return self._parallel.arriving(work, lambda: in_sample_order(everyone))

    def start_return(self, grad: Tensor) -> Arriving[Tensor]:
        everyone = by_rank(grad, self._group.size)
        own = torch.empty_like(everyone[0])
        work = self._group.start_reduce_scatter(own, everyone)
        return self._parallel.arriving(work, lambda: own)

    def row_of(self, place: int) -> int:
        return place


class WindowExchange:
    """Only what the windows reach, which lies with a few neighbours. One all-to-all carries it."""

    def __init__(self, parallel: ContextParallel, own_length: int, window: int) -> None:
        self._parallel, self._group, self._own_length = parallel, parallel.group, own_length
        rank, size = self._group.rank, self._group.size
        sent = [pieces(rank, peer, size, own_length, window) for peer in range(size)]
        received = [pieces(peer, rank, size, own_length, window) for peer in range(size)]
        self._sent_splits, self._received_splits = (
            [sum(piece.length for piece in own) for own in peers] for peers in (sent, received)
        )
        self._sent, self._received = ([x for own in p for x in own] for p in (sent, received))
        self._in_order = sorted(self._received)

    def start_fetch(self, own: Tensor) -> Arriving[Tensor]:
        message = torch.cat([own.narrow(0, piece.row, piece.length) for piece in self._sent])
        received = own.new_empty((sum(self._received_splits), *own.shape[1:]))
        splits = self._received_splits, self._sent_splits
        work = self._group.start_all_to_all(received, message, *splits)

        def ordered() -> Tensor:
            parts = received.split([piece.length for piece in self._received])
            by_piece = dict(zip(self._received, parts, strict=True))
            return torch.cat([by_piece[piece] for piece in self._in_order])

        return self._parallel.arriving(work, ordered)

    def start_return(self, grad: Tensor) -> Arriving[Tensor]:
        parts = grad.split([piece.length for piece in self._in_order])
        by_piece = dict(zip(self._in_order, parts, strict=True))
        message = torch.cat([by_piece[piece] for piece in self._received])
        returned = grad.new_empty((sum(self._sent_splits), *grad.shape[1:]))
        splits = self._sent_splits, self._received_splits
        work = self._group.start_all_to_all(returned, message, *splits)

        def summed() -> Tensor:
            own = returned.new_zeros((self._own_length, *returned.shape[1:]))
            terms = returned.split([piece.length for piece in self._sent])
            for piece, term in zip(self._sent, terms, strict=True):
                own.narrow(0, piece.row, piece.length).add_(term)
            return own

        return self._parallel.arriving(work, summed)

    def row_of(self, place: int) -> int:
        rows = accumulate((piece.length for piece in self._in_order), initial=0)
        return next(
            row + place - piece.place
            for piece, row in zip(self._in_order, rows, strict=False)
            if place < piece.place + piece.length
        )
