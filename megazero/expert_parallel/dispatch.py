"""The way of a micro-batch's rows to their experts and back. Forward and backward share it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megazero.config.layout import dispatch_waves
from megazero.distributed.work import Work
from megazero.expert_parallel.context import ExpertParallel
from megazero.kernels.grouped_matmul import Groups


class Wave(NamedTuple):
    """Some of every rank's experts, whose rows travel in one all-to-all."""

    experts: slice  # Of this rank's own.
    groups: Groups  # The rows that those experts get.
    rows: slice = slice(None)  # Of this rank's sorted rows: those that it sends.
    sent: Sequence[int] = ()  # How many, by rank.
    received: Sequence[int] = ()
    # Rows arrive by rank, and are multiplied by expert. None where the two orders are the same.
    by_expert: Tensor | None = None
    by_rank: Tensor | None = None


class Arrival(NamedTuple):
    wave: Wave
    rows: Tensor
    work: Work

    def take(self) -> Tensor:
        """The rows, by expert."""
        self.work.wait()
        order = self.wave.by_expert
        return self.rows if order is None else self.rows.index_select(0, order)


class Dispatch:
    """Making it is collective, and is the layer's only read by the host."""

    def __init__(
        self, choices: Tensor, experts: int, parallel: ExpertParallel, *, needs_sizes: bool
    ) -> None:
        """`choices` are int64 [tokens, k]. `needs_sizes`: the matmul wants them on the host."""
        self.parallel, ranks = parallel, parallel.group.size
        self.stays = ranks == 1
        own = experts // ranks
        spans = dispatch_waves(own) if ranks > 1 else [slice(0, own)]

        def wave_first(numbers: Tensor) -> Tensor:
            """A key that sorts experts by wave, then by rank."""
            if len(spans) == 1:
                return numbers
            return numbers + numbers % own // spans[0].stop * experts

        keys, self._order = wave_first(choices.flatten()).sort(stable=True)
        self._tokens = self._order // choices.shape[1]  # Of each sorted row.
        self._places = self._order.argsort().view_as(choices)  # The sorted row of each choice.
        # Unlike bincount, a search needs no read by the host.
        wanted = wave_first(torch.arange(experts, device=choices.device))
        ends = torch.searchsorted(keys, wanted, right=True, out_int32=True)
        if self.stays and not needs_sizes:
            self.waves = [Wave(spans[0], Groups(ends, None))]
            return
        sending = (ends - torch.searchsorted(keys, wanted, out_int32=True)).view(ranks, own)
        receiving = sending if self.stays else parallel.group.all_to_all(sending)
        counts = torch.stack([sending, receiving])
        sent, received = read_counts(counts, len(keys), parallel.group.rank)
        firsts = accumulate((sum(sum(row[span]) for row in sent) for span in spans), initial=0)
        self.waves = [
            _wave(span, first, sent, received, receiving)
            for span, first in zip(spans, firsts, strict=False)
        ]

    def send_tokens(self, x: Tensor) -> list[Arrival]:
        """[tokens, width]: each token's row goes to all its experts."""
        return [self._send(x, self._tokens, wave) for wave in self.waves]

    def send_choices(self, values: Tensor) -> list[Arrival]:
        """[tokens, k]: each value goes to its own expert, as a row of one."""
        return [self._send(values.reshape(-1, 1), self._order, wave) for wave in self.waves]

    def _send(self, source: Tensor, index: Tensor, wave: Wave) -> Arrival:
        rows = source.index_select(0, index[wave.rows])
        if self.stays:
            return Arrival(wave, rows, Work())
        arriving = rows.new_empty((sum(wave.received), rows.shape[1]))
        work = self.parallel.group.start_all_to_all(arriving, rows, wave.received, wave.sent)
        if not self.parallel.overlap:
            work.wait()
        return Arrival(wave, arriving, work)

    def returns(self) -> "Returns":
        return Returns(self.parallel, self._places)


class Returns:
    """The experts' rows on their way back to the tokens."""

    def __init__(self, parallel: ExpertParallel, places: Tensor) -> None:
        self._parallel, self._places = parallel, places
        self._works: list[Work] = []

    def add(self, wave: Wave, rows: Tensor) -> None:
        group = self._parallel.group
        if group.size == 1:
            self._rows = rows
            return
        if not self._works:
            self._rows = rows.new_empty((self._places.numel(), rows.shape[1]))
        rows = rows if wave.by_rank is None else rows.index_select(0, wave.by_rank)
        work = group.start_all_to_all(self._rows[wave.rows], rows, wave.sent, wave.received)
        self._works.append(work)
        if not self._parallel.overlap:
            work.wait()

    def by_choice(self) -> Tensor:
        """[tokens, k], from rows of one."""
        return self._arrived().flatten()[self._places]

    def summed(self, weights: Tensor | None = None) -> Tensor:
        """[tokens, width]. One pass gathers, weighs and adds, in the order of the choices."""
        rows = self._arrived()
        factors = None if weights is None else weights.to(rows.dtype)
        return F.embedding_bag(self._places, rows, mode="sum", per_sample_weights=factors)

    def _arrived(self) -> Tensor:
        for work in self._works:
            work.wait()
        return self._rows


def read_counts(counts: Tensor, rows: int, rank: int) -> list[list[list[int]]]:
    """[sent or received, rank, that rank's or this rank's expert]."""
    return even_counts(counts.shape, rows, rank) if counts.is_meta else counts.tolist()


def even_counts(shape: Sequence[int], rows: int, rank: int) -> list[list[list[int]]]:
    """If every rank spread its `rows` evenly over the experts, as a dry run assumes."""
    _, ranks, own = shape
    each, rest = divmod(rows, ranks * own)
    sent = [[each + (peer * own + n < rest) for n in range(own)] for peer in range(ranks)]
    return [sent, [sent[rank]] * ranks]


def _wave(
    span: slice, first: int, sent: list[list[int]], received: list[list[int]], on_device: Tensor
) -> Wave:
    """`on_device` has the values of `received`."""
    counts = on_device[:, span]
    sizes = [sum(column) for column in zip(*(row[span] for row in received), strict=True)]
    groups = Groups(counts.sum(0).cumsum(0, dtype=torch.int32), sizes)
    out, arriving = ([sum(row[span]) for row in rows] for rows in (sent, received))
    wave = Wave(span, groups, slice(first, first + sum(out)), out, arriving)
    if min(counts.shape) == 1:
        return wave
    # An arriving row's place among the [rank, expert] counts gives its expert.
    rows = torch.arange(sum(sizes), device=counts.device)
    experts = torch.searchsorted(counts.flatten().cumsum(0), rows, right=True) % len(sizes)
    by_expert = experts.argsort(stable=True)
    return wave._replace(by_expert=by_expert, by_rank=by_expert.argsort())
