"""What NCCL is asked to set up, and what an operation costs the host."""

import cProfile
import os
import pstats
import sys
import time

import pytest
import torch
import torch.distributed as dist  # noqa: TID251

import megazero
from megazero.distributed.rendezvous import leave
from megazero.distributed.watchdog.watchdog import Watchdog
from tests.cuda import card
from tests.cuda.checks import assert_matched
from tests.cuda.runs import run_function


def calls_of(start):
    """As cProfile counts them, once the probe has events to spare."""
    for _ in range(3):
        start().wait()
    probe = Watchdog.running()._monitor.recorder.probe
    enough = probe.reading.number + 2
    while probe.reading.number < enough:
        time.sleep(0.05)
    with cProfile.Profile() as profile:
        start().wait()
    return pstats.Stats(profile).total_calls


def communicate():
    topology = megazero.Topology(pipeline=3)
    tie = topology.subgroup("tie", "pipeline", [[0, 2]])
    assert topology.world is topology.pipeline
    group, at_start = topology.pipeline, card.counts()
    card.trace("warm", rank=group.rank)
    ahead, behind = (group.rank + 1) % 3, (group.rank - 1) % 3
    part, spare, whole = (torch.ones(n, device="cuda") for n in (8, 8, 24))
    tie.all_reduce(part)
    starts = {
        "all_reduce": lambda: group.start_all_reduce(part),
        "all_gather": lambda: group.start_all_gather(whole, part),
        "reduce_scatter": lambda: group.start_reduce_scatter(part, whole),
        "exchange": lambda: group.start_exchange({ahead: part}, {behind: spare}),
        "send": lambda: group.start_send(part, ahead),
        "receive": lambda: group.start_receive(spare, behind),
    }
    calls = {kind: calls_of(start) for kind, start in starts.items()}
    recorder = topology.watchdog._monitor.recorder
    latest = [channel.entries[-1] for channel in recorder.channels.values() if channel.on_gpu]
    return {
        "calls": calls,
        "results": {entry.signature: entry.receipt.wait() for entry in latest},
        "syncs": (at_start.syncs, card.counts().syncs),
        "connect": os.environ["NCCL_RUNTIME_CONNECT"],
    }


@pytest.fixture(scope="module")
def run():
    def environment(rank):
        return {"NCCL_RUNTIME_CONNECT": "1" if rank == 1 else None}

    return run_function(communicate, ranks=3, environment=environment, timeout=100)


def test_only_messages_between_stages_get_few_thread_blocks(run):
    for rank in range(3):
        caps = {made["comm"]: made["max_ctas"] for made in run.trace(rank, "communicator")}
        collectives = run.trace(rank, "all_reduce", "all_gather", "reduce_scatter")
        assert 4 not in {caps[call["comm"]] for call in collectives}
        messages = [call for call in run.trace(rank, "send", "receive") if call["size"] == 2]
        assert len({call["stream"] for call in messages}) == 2  # One for each neighbour.
        assert {caps[call["comm"]] for call in messages} == {4}


def test_each_link_carries_messages_between_its_two_ends(run):
    def messages(kind, source, target):
        calls = (call for rank in range(3) for call in run.trace(rank, kind))
        return sorted((c["comm"], c[source], c[target], c["count"]) for c in calls)

    assert messages("send", "rank", "peer") == messages("receive", "peer", "rank")


def test_the_warm_up_connects_everything_and_is_awaited(run):
    assert [value["connect"] for value in run.values] == ["0", "1", "0"]
    assert [value["syncs"] for value in run.values] == [(2, 2), (1, 1), (2, 2)]  # One a group.
    for rank in range(3):
        assert run.trace(rank, "communicator", "warm")[-1]["call"] == "warm"


def test_every_kind_of_operation_gives_a_receipt_that_completes(run):
    results = run.values[0]["results"]
    assert {"exchange of 8 float32", "all_reduce (sum) of 8 float32"} <= results.keys()
    assert "send/receive of 8 float32 from rank 0 to rank 1" in results
    assert set(results.values()) == {0}


def test_an_operation_takes_few_python_calls(run):
    assert max(run.values[0]["calls"].values()) <= 52, run.values[0]["calls"]


def test_no_rank_warns(run):
    assert run.stderr == ""


# Rows, by sender and receiver. Rank 1 sends nothing.
ROWS = [[1, 3], [0, 0]]


def dispatch():
    topology = megazero.Topology()
    group = topology.flatten("dispatch", "data", own_communicator=True)
    sent = ROWS[group.rank]
    received = group.all_to_all(torch.tensor(sent, device="cuda")).tolist()
    tokens = torch.ones(sum(sent), 8, device="cuda")
    before = card.counts().syncs
    output = group.all_to_all(tokens, received, sent)
    syncs = card.counts().syncs - before
    topology.zero.all_reduce(torch.ones(5, device="cuda"))
    channels = topology.watchdog._monitor.recorder.channels.values()
    last = [channel.entries[-1] for channel in channels if channel.group == "dispatch"][-1]
    return received, len(output), syncs, last.signature, last.receipt.wait()


def test_all_to_all_runs_on_a_communicator_of_its_own_and_reads_nothing_back():
    run = run_function(dispatch, ranks=2, timeout=100)
    assert run.values == [([n, 0], n, 0, "all_to_all of float32", 0) for n in ROWS[0]]
    assert run.stderr == ""
    assert_matched(run)
    for rank in range(2):
        calls, reduction = (
            run.trace(rank, "all_to_all", "send", "receive"),
            run.trace(rank, "all_reduce")[-1],
        )
        assert reduction["count"] == 5
        for key in ("comm", "stream"):
            (own,) = {call[key] for call in calls}
            assert own != reduction[key]
    assert [call["count"] for call in run.trace(0, "send")] == [8, 24]


def swap_in_a_group_of_no_named_backend():
    dist.init_process_group()
    group = megazero.Topology().world
    ours, theirs = (torch.ones(8, device="cuda") for _ in range(2))
    group.start_exchange({1 - group.rank: ours}, {1 - group.rank: theirs}).wait()
    channels = Watchdog.running()._monitor.recorder.channels.values()
    entries = [entry for channel in channels if channel.on_gpu for entry in channel.entries]
    return [(entry.signature, entry.receipt is not None) for entry in entries]


def test_nccl_is_recognised_where_a_script_left_the_backend_to_pytorch():
    run = run_function(swap_in_a_group_of_no_named_backend, ranks=2, timeout=100)
    operations = "the warm-up all_reduce (sum) of 1 float32", "exchange of 8 float32"
    assert run.values == [[(operation, True) for operation in operations]] * 2


def outlive_rank_0():
    topology = megazero.Topology()
    topology.world.barrier()
    if topology.world.rank:
        topology.watchdog.leave()
        time.sleep(4)  # c10d's heartbeat thread wakes every second.
    leave()
    sys.exit()


def test_a_rank_that_outlives_the_stores_host_does_not_warn():
    assert run_function(outlive_rank_0, ranks=2, timeout=100).stderr == ""
