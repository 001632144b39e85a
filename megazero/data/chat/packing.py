"""Best-fit-decreasing packing of whole sequences into samples (Ding et al., 2024)."""

from array import array
from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np

from megazero.data.reading import Integers


def shuffled(count: int) -> Integers:
    """The same in every run. The legacy generator, because its stream is frozen for good."""
    return np.random.RandomState(0).permutation(count)


def best_fit(lengths: Integers, capacity: int) -> Integers:
    """Each sequence's sample. The longest go first, each into the fullest sample that has room."""
    # Neighbours in a file are often alike, so equal lengths do not stay in their order.
    order = shuffled(len(lengths))
    order = order[np.argsort(-lengths[order], kind="stable")]
    rooms: list[int] = []  # Sorted: the amounts of room that some sample has.
    with_room: dict[int, array[int]] = defaultdict(lambda: array("q"))
    samples, count = np.empty(len(lengths), np.int64), 0
    for sequence, length in zip(order.data, lengths[order].data, strict=True):
        if (place := bisect_left(rooms, length)) == len(rooms):
            sample, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            sample = with_room[room].pop()
            if not with_room[room]:
                del rooms[place]
        samples[sequence], left = sample, room - length
        if not with_room[left]:
            insort(rooms, left)
        with_room[left].append(sample)
    return samples
