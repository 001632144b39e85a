"""The stand-in itself: it must show what the other tests rely on it to show."""

import torch
import torch.distributed as dist  # noqa: TID251

import megazero
from tests.cuda import card
from tests.cuda.runs import run_function


def talk():
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = 4
    megazero.init_distributed()
    rank, gathered = dist.get_rank(), [None, None]
    group = dist.new_group(pg_options=options)
    dist.all_gather_object(gathered, f"from {rank}", group)
    sent, received = torch.empty(2, 6, device="cuda")
    world = megazero.Topology(tensor=2).tensor
    world.start_exchange({1 - rank: sent}, {1 - rank: received}).wait()
    return gathered, card.current_device()


def test_ranks_exchange_objects_and_each_nccl_call_is_traced():
    run = run_function(talk, ranks=2, environment={"CUDA_VISIBLE_DEVICES": "5,3"})
    assert run.values == [(["from 0", "from 1"], rank) for rank in range(2)]
    assert run.cards == [3, 5]
    assert 4 in [record["max_ctas"] for record in run.trace(5, "communicator")]
    receive, send = run.trace(5, "send", "receive")[-2:]
    assert (send["count"], send["dtype"], send["peer"]) == (6, "float32", 1)
    assert send["batch"] == receive["batch"]


def events_around_a_collective(hang):
    megazero.init_distributed()
    before, after, tensor = torch.cuda.Event(), torch.cuda.Event(), torch.empty(1, device="cuda")
    hang()
    before.record()
    dist.all_reduce(tensor)
    after.record()
    return before.query(), after.query()


def test_a_hang_leaves_later_events_open():
    for hang, arrived in ((card.hang_in_compute, False), (card.hang_in_next_collective, True)):
        assert run_function(events_around_a_collective, hang, ranks=1).values == [(arrived, False)]


def count_then_start():
    return torch.cuda.device_count(), card.cuda_has_started(), torch.cuda.is_available()


def test_cards_are_counted_without_cuda_which_an_old_driver_does_not_start():
    assert run_function(count_then_start).values == [(8, False, True)]
    run = run_function(count_then_start, environment={"STAND_IN_OLD_DRIVER": 1, "STAND_IN_GPUS": 2})
    assert run.values == [(2, False, False)]
    assert "driver on your system is too old" in run.stderr
