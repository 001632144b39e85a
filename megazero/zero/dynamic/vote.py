"""A vote: the union of what the data-parallel ranks say, as one small collective on the host."""

import itertools
import secrets
from collections.abc import Iterable, Mapping
from contextlib import nullcontext

import numpy as np
import torch

from megazero.config.axes import zero_axes
from megazero.config.environment import gloo_connects_on_use
from megazero.distributed.group import Group
from megazero.distributed.topology import Topology
from megazero.errors import RunError

_ID_BYTES = 8
_FEW_RANKS = 16  # These all-gather their ballots, in one round.


def vote_group(topology: Topology) -> Group:
    """The data-parallel ranks, on the host. Many connect only to the log N peers that they use."""
    size = topology.zero.size
    with gloo_connects_on_use() if size > _FEW_RANKS else nullcontext():
        return topology.subgroup("vote", zero_axes(), [range(size)], on_host=True)


class Vote:
    """Every ballot has the same `questions`, each with its number of possible answers.

    So any vote pairs with any other, wherever in their programs the ranks are. Another engine's
    votes may use the same group, and are told by their engine's id.
    """

    def __init__(self, group: Group, questions: Mapping[str, int]) -> None:
        self._group = group
        drawn = group.broadcast_object(list(secrets.token_bytes(_ID_BYTES)))
        # With its complement, so that the maximum of two ids is neither.
        self._engine_id = np.array([*drawn, *(255 - byte for byte in drawn)], dtype=np.uint8)
        edges = list(itertools.accumulate(questions.values(), initial=len(self._engine_id)))
        self._ballot = torch.zeros(edges[-1], dtype=torch.uint8, device="cpu")
        self._bits = self._ballot.numpy()
        self._id_field, *sections = np.split(self._bits, edges[:-1])
        self._questions = dict(zip(questions, sections, strict=True))

    def cast(self, **answers: Iterable[int]) -> dict[str, list[int]]:
        """For each question, the answers that any rank gave, in ascending order."""
        self._bits.fill(0)
        self._id_field[:] = self._engine_id
        for question, ours in answers.items():
            self._questions[question][list(ours)] = 1
        if self._group.size <= _FEW_RANKS:
            self._group.all_gather(self._ballot).numpy().max(0, out=self._bits)
        else:
            self._disseminate()
        if self._id_field.tobytes() != self._engine_id.tobytes():
            raise RunError(
                "data-parallel ranks are in calls of different engines. Every rank must go from "
                "one engine to another at the same point; join() serves only its own engine"
            )
        return {name: bits.nonzero()[0].tolist() for name, bits in self._questions.items()}

    def _disseminate(self) -> None:
        """The union in ceil(log2 N) rounds, where gloo's all-reduce takes 2(N - 1).

        After round k a rank has the ballots of the 2^k ranks up to itself. Receiving one twice
        does not change a union, so N need not be a power of two.
        """
        group, received = self._group, torch.empty_like(self._ballot)
        for exponent in range((group.size - 1).bit_length()):
            target, source = ((group.rank + sign * 2**exponent) % group.size for sign in (1, -1))
            group.start_exchange({target: self._ballot}, {source: received}).wait()
            np.maximum(self._bits, received.numpy(), out=self._bits)
