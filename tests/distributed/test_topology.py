import itertools
import time
from datetime import timedelta

import pytest
import torch

from megazero.config.axes import EXPERT, EXPERT_DATA
from megazero.config.layout import LayoutConfig, ZeroConfig, local_layout
from megazero.distributed.fake import FakeTopology
from megazero.distributed.grid import RankGrid
from megazero.distributed.group import Group
from megazero.distributed.topology import Topology, warm_up
from megazero.errors import UsageError
from tests.distributed.watchdog.jobs import run_job
from tests.ranks import run_ranks
from tests.transports import use_late_transport, use_native_collectives


def test_the_default_order_is_megatrons():
    grid = RankGrid.ordered("tp-dp-pp", tensor=2, context=4, data=3, pipeline=5)
    for tp, cp, dp, pp in itertools.product(range(2), range(4), range(3), range(5)):
        place = {"tensor": tp, "context": cp, "data": dp, "pipeline": pp}
        assert grid.coordinates(tp + 2 * (cp + 4 * (dp + 3 * pp))) == place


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


def test_a_fourth_axis_joins_the_order_the_grid_and_the_layout():
    grid = RankGrid.ordered("dp-tp-pp", tensor=2, context=2, data=3)
    assert list(grid.sizes) == ["data", "tensor", "context", "pipeline"]
    assert grid.describe(7) == "rank 7 (tensor 0, context 1, data 1, pipeline 0)"
    assert grid.lines("context", "data") == [[0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]]
    assert "context" not in RankGrid.ordered("tp-dp-pp", data=2).describe(1)
    for order in ("tp-cp-dp", "tp-cp-cp-dp-pp", "tp-xp-dp-pp"):
        with pytest.raises(UsageError, match="once each, and may name cp and ep once, as in"):
            RankGrid.ordered(order)

    layout = LayoutConfig(8, 4, 16, context=4, zero=ZeroConfig(3, shard_size=8))
    assert (layout.world_size, layout.zero_size) == (2048, 64)
    fake = FakeTopology(layout, rank=8 * 5)
    assert (fake.data.rank, fake.axes["context"].rank, fake.zero.rank) == (1, 1, 5)
    small = local_layout(layout)
    assert (set(small.sizes.values()), small.zero.shard_size) == ({2}, 2)


@pytest.mark.parametrize(
    ("order", "other_experts", "same_experts"),
    [("tp-cp-ep-dp-pp", [0, 2, 4], [0, 6]), ("tp-cp-dp-ep-pp", [0, 4, 8], [0, 2])],
)
def test_experts_divide_the_data_and_context_ranks(order, other_experts, same_experts):
    grid = RankGrid.ordered(order, tensor=2, context=2, data=3, pipeline=2, expert=3)
    assert (grid.lines(EXPERT)[0], grid.lines(EXPERT_DATA)[0]) == (other_experts, same_experts)
    for axes in ([EXPERT], [EXPERT_DATA], ["tensor", EXPERT_DATA]):
        assert sorted(itertools.chain(*grid.lines(*axes))) == list(range(24))


def test_of_two_equal_axes_the_models_shrinks_first():
    assert local_layout(LayoutConfig(1, 4, 4)).sizes == {
        "tensor": 1,
        "context": 1,
        "pipeline": 2,
        "data": 4,
    }


def members_on_four_axes():
    with pytest.raises(UsageError, match="tensor 1 x context 3 x pipeline 1 x data 1 does not"):
        Topology(context=3)
    topology = Topology(context=2, order="tp-dp-cp-pp")
    groups = {name: getattr(topology, name) for name in ("data", "zero", "loss")}
    groups["context"] = topology.axes["context"]
    groups["own"] = topology.flatten("dispatch", ["data", "context"], own_communicator=True)
    assert topology.zero is topology.world is not groups["own"]
    assert topology.flatten("dispatch", ["context", "data"], own_communicator=True) is groups["own"]

    # On one communicator, the ranks could not start these in different orders.
    tensors = {"zero": torch.ones(3), "own": torch.full((5,), 2.0)}
    order = sorted(tensors, reverse=topology.world.rank == 0)
    for work in [groups[name].start_all_reduce(tensors[name]) for name in order]:
        work.wait()
    assert [tensor.unique().item() for tensor in tensors.values()] == [4, 8]
    return {name: group.all_gather_object(topology.world.rank) for name, group in groups.items()}


def test_real_ranks_flatten_a_fourth_axis_into_their_groups():
    everyone = {name: [0, 1, 2, 3] for name in ("zero", "loss", "own")}
    assert run_ranks(4, members_on_four_axes)[3] == {"data": [2, 3], "context": [1, 3], **everyone}


def test_an_axis_that_is_not_in_the_table_is_refused():
    with pytest.raises(TypeError, match="no axis experts"):
        Topology(experts=2)


# Rows, by sender and receiver. Rank 1 sends nothing, and rank 2 receives nothing.
ROWS = [[1, 3, 0], [0, 0, 0], [2, 1, 0]]


def rows_for(source, target, dtype):
    count = ROWS[source][target]
    return (torch.arange(2 * count).view(count, 2) + 10 * source + 30 * target).to(dtype)


def dispatch(install):
    if install:
        install()
    topology = Topology()
    group, me = topology.world, topology.world.rank
    received = group.all_to_all(torch.tensor(ROWS[me])).tolist()
    assert received == [row[me] for row in ROWS]
    assert topology.comm_stats.bytes_sent.pop("data") == 2 * 8
    for dtype in (torch.bfloat16, torch.complex64, torch.float32):
        source = torch.cat([rows_for(me, peer, dtype) for peer in range(3)])
        wanted = torch.cat([rows_for(peer, me, dtype) for peer in range(3)])
        assert torch.equal(group.all_to_all(source, received, ROWS[me]), wanted)
    assert group.all_to_all(torch.empty(0, 2), [0] * 3, [0] * 3).shape == (0, 2)
    digests = group.all_gather_object(topology.watchdog.digests)
    assert digests[0] and all(theirs == digests[0] for theirs in digests)

    topology.comm_stats.bytes_sent.clear()
    group.start_all_to_all(wanted, source, received, ROWS[me]).wait()
    return topology.comm_stats.recent[-1].kind, topology.comm_stats.bytes_sent["data"]


@pytest.mark.parametrize("install", [None, use_late_transport])
def test_all_to_all_takes_equal_and_uneven_splits_and_counts_what_leaves(install):
    assert run_ranks(3, dispatch, install) == [("all_to_all", 8 * rows) for rows in (3, 0, 3)]


def dispatch_until_rank_2_strays(rank):
    group = Topology(timeout=timedelta(seconds=30)).world
    source, received = torch.ones(sum(ROWS[rank])), [row[rank] for row in ROWS]
    for _ in range(3):
        group.all_to_all(source, received, ROWS[rank])
    if rank == 2:
        group.all_reduce(torch.ones(8))
    group.all_to_all(source, received, ROWS[rank])
    time.sleep(30)


def test_the_watchdog_passes_uneven_splits_and_names_another_collective():
    headline = run_job(3, dispatch_until_rank_2_strays).headline
    assert "rank 2 (tensor 0, data 2, pipeline 0) issued all_reduce (sum) of 8 float32" in headline
    assert "as operation 4" in headline and "issued all_to_all of float32" in headline


def test_all_to_all_alone_and_in_a_fake_world_returns_what_was_sent():
    source, fake = torch.arange(8.0).view(4, 2), FakeTopology(LayoutConfig(data=2))
    assert torch.equal(Group.alone().all_to_all(source, [4], [4]), source)
    assert torch.equal(fake.data.all_to_all(source), source)
    assert torch.equal(fake.data.all_to_all(source, [1, 3], [1, 3]), source)
    assert fake.data.all_to_all(source.to("meta"), [1, 5], [1, 3]).shape == (6, 2)
    assert fake.comm_stats.bytes_sent["data"] == 8 * (2 + 3 + 3)


@pytest.mark.parametrize(
    ("rows", "splits", "message"),
    [
        (3, (), "no 2 equal splits"),
        (3, (None, [1, 2]), "both lists"),
        (3, ([1, 2], [1, 1]), r"\[1, 1\] do not divide"),
        (3, ([1, 2], [3]), r"\[3\] do not divide"),
        (3, ([1, 2], [2, 1]), "from itself"),
    ],
)
def test_all_to_all_refuses_splits_that_do_not_fit(rows, splits, message):
    with pytest.raises(ValueError, match=message):
        FakeTopology(LayoutConfig(data=2)).data.all_to_all(torch.ones(rows, 2), *splits)
