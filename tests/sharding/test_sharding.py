import itertools
import math

import pytest
import torch

from megazero.sharding.boxes import Box, LocalChunk, chunks_of, cut_range
from megazero.sharding.initialization import initialize
from megazero.sharding.spec import Normal, ParamSpec, Segment

QKV = (Segment("q", 24, 2), Segment("k", 4, 2), Segment("v", 4, 2))
SPECS = [
    ParamSpec("whole", (5, 7), Normal(1)),
    ParamSpec("vocabulary", (301, 3), Normal(1), split_dim=0, pad_to=8),
    ParamSpec("qkv", (32, 3), Normal(1), split_dim=0, segments=QKV),
    ParamSpec("rows", (3, 600), Normal(1), split_dim=1),
]


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 2), (3, 0)])
def test_a_flat_range_is_cut_into_few_boxes_that_hold_just_it(shape):
    numbers = torch.arange(math.prod(shape)).view(shape)
    for start, stop in itertools.combinations_with_replacement(range(numbers.numel() + 1), 2):
        boxes = list(cut_range(shape, start, stop))
        held = [number for box in boxes for number in numbers[box.slices].flatten().tolist()]
        assert held == list(range(start, stop))
        assert len(boxes) <= max(1, 2 * len(shape) - 1)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
@pytest.mark.parametrize("ranks", [1, 2, 4, 6])
def test_shards_of_shards_hold_the_whole_initial_tensor_once(spec, ranks):
    whole = torch.empty(spec.shape)
    initialize(LocalChunk(spec, Box.whole(spec.shape), whole, True), seed=3)
    owners = torch.zeros(spec.shape)
    for rank in range(ranks):
        start = 0
        for shard in torch.zeros(math.prod(spec.local_shape(ranks))).tensor_split(3):
            for part in chunks_of(spec, rank, ranks, shard, start):
                initialize(part, seed=3)
                assert torch.equal(part.view, whole[part.box.slices])
                owners[part.box.slices] += part.first_copy
            start += len(shard)
    assert (owners == 1).all()


def test_initial_weights_are_normal_and_differ_by_tile_name_and_seed():
    def draw(name, seed):
        spec, values = ParamSpec(name, (512, 512), Normal(0.02)), torch.empty(512, 512)
        initialize(LocalChunk(spec, Box.whole(spec.shape), values, True), seed)
        return values

    first = draw("a", 0)
    assert first.std().item() == pytest.approx(0.02, rel=0.01)
    tiles = [first[:256, :256], first[:256, 256:], first[256:, :256]]
    tiles += [draw("b", 0)[:256, :256], draw("a", 1)[:256, :256]]
    correlations = torch.corrcoef(torch.stack(tiles).flatten(1)) - torch.eye(5)
    assert correlations.abs().max() < 0.02
