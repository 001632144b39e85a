"""A vote: the union of what the data-parallel ranks say, as one small all-reduce on the host."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from megazero.topology.group import Group


class Vote:
    """Every ballot has the same `questions`, each with so many possible answers.

    So any vote pairs with any other, wherever in their programs the ranks are.
    """

    def __init__(self, group: Group, questions: Mapping[str, int]) -> None:
        self._group = group
        edges = [0, *itertools.accumulate(questions.values())]
        self._ballot = torch.zeros(edges[-1], dtype=torch.uint8, device="cpu")
        self._bits = self._ballot.numpy()
        self._questions = dict(zip(questions, np.split(self._bits, edges[1:-1]), strict=True))

    def cast(self, **answers: Iterable[int]) -> dict[str, list[int]]:
        """For each question, the answers that any rank gave, in ascending order."""
        self._bits.fill(0)
        for question, ours in answers.items():
            self._questions[question][list(ours)] = 1
        self._group.all_reduce(self._ballot, "max")
        return {name: bits.nonzero()[0].tolist() for name, bits in self._questions.items()}
