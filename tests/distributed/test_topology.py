import itertools

import pytest
import torch

from megazero.distributed.grid import RankGrid
from megazero.distributed.group import Group
from megazero.distributed.topology import Topology, warm_up
from megazero.errors import UsageError
from tests.ranks import run_ranks
from tests.transports import use_native_collectives


def test_the_default_order_is_megatrons():
    grid = RankGrid.ordered("tp-dp-pp", tensor=2, data=3, pipeline=5)
    for tp, dp, pp in itertools.product(range(2), range(3), range(5)):
        place = {"tensor": tp, "data": dp, "pipeline": pp}
        assert grid.coordinates(tp + 2 * (dp + 3 * pp)) == place


@pytest.mark.parametrize("order", ["-".join(p) for p in itertools.permutations(["tp", "dp", "pp"])])
def test_each_axis_divides_the_world_into_lines_in_coordinate_order(order):
    grid = RankGrid.ordered(order, tensor=2, data=3, pipeline=5)
    for axis in grid.sizes:
        assert sorted(itertools.chain(*grid.lines(axis))) == list(range(30))
        for line in grid.lines(axis):
            first = grid.coordinates(line[0])
            assert [grid.coordinates(rank) for rank in line] == [
                first | {axis: index} for index in range(len(line))
            ]


def communicate(native):
    if native:
        use_native_collectives()
    topology = Topology(tensor=2)
    data, me = topology.data, float(topology.world.rank)
    warm_up(data, neighbours=True)  # As with NCCL. It must leave no message behind.
    rooted, summed, part = torch.tensor([me]), torch.tensor([me]), torch.empty(2)
    data.broadcast(rooted, root=1)
    data.all_reduce(summed)
    data.start_reduce_scatter(part, torch.arange(6.0) + me).wait()
    passed = torch.empty(1)
    receiving = data.start_receive(passed, (data.rank - 1) % 3)
    data.start_send(torch.tensor([me]), (data.rank + 1) % 3).wait()
    receiving.wait()
    return {
        "broadcast": rooted.item(),
        "sum": summed.item(),
        "scatter": part.tolist(),
        "gather": data.all_gather(torch.tensor(me)).tolist(),
        "ring": passed.item(),
        "objects": data.all_gather_object("é" * int(me)),
        "object": data.broadcast_object({"from": "x" * int(me)}, root=2),
        "shortest": data.broadcast_object(int(me)),
    }


@pytest.mark.parametrize("native", [False, True])
def test_a_group_without_global_rank_zero_speaks_in_its_own_ranks(native):
    # Rank 3 is the middle of the data group [1, 3, 5].
    assert run_ranks(6, communicate, native)[3] == {
        "broadcast": 3,
        "sum": 9,
        "scatter": [15, 18],
        "gather": [1, 3, 5],
        "ring": 1,
        "objects": ["é", "ééé", "ééééé"],
        "object": {"from": "xxxxx"},
        "shortest": 1,
    }


def test_a_group_refuses_global_roots_and_strided_views():
    with pytest.raises(ValueError, match="group-local"):
        Group.alone().broadcast(torch.zeros(2), root=1)
    with pytest.raises(ValueError, match="not contiguous"):
        Group.alone().all_reduce(torch.zeros(2, 2)[:, 0])


@pytest.mark.parametrize("sizes", [{"tensor": 2}, {"pipeline": 0}, {"data": 3}])
def test_sizes_that_do_not_make_the_world_are_refused(sizes):
    with pytest.raises(UsageError, match="1 ranks"):
        Topology(**sizes)
