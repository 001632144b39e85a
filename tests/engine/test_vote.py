"""Many ranks vote in log N rounds, over few connections. Here the threshold is lowered."""

import math
import os
import threading
from datetime import timedelta
from pathlib import Path

import pytest

import megazero
from megazero.config.environment import gloo_connects_on_use
from megazero.zero.dynamic import vote
from tests.distributed.watchdog.jobs import run_job
from tests.engine.support import Pair, Routed, on_ranks, own_route, settings
from tests.ranks import run_ranks


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def vote_among(sizes):
    vote._FEW_RANKS = 1
    topology, seen = megazero.Topology(), {}
    for size in sizes:
        with gloo_connects_on_use():
            group = topology.subgroup("vote", "data", [range(size)], on_host=True)
        if group.size > 1:
            ballot = vote.Vote(group, {"who": size})
            topology.comm_stats.recent.clear()
            tally = ballot.cast(who=[group.rank])["who"]
            seen[size] = tally, [operation.kind for operation in topology.comm_stats.recent]
    return seen


def test_any_number_of_ranks_hear_all_ballots_in_log_rounds():
    for rank, seen in enumerate(run_ranks(6, vote_among, range(2, 7))):
        assert seen == {
            size: (list(range(size)), ["exchange"] * math.ceil(math.log2(size)))
            for size in range(max(2, rank + 1), 7)
        }


def connections_of_a_new_group(few):
    vote._FEW_RANKS = few
    topology = megazero.Topology()
    before = open_files()
    vote.vote_group(topology)
    opened = open_files() - before
    topology.world.barrier()
    return opened, "TORCH_GLOO_LAZY_INIT" in os.environ


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="counts open files in /proc")
def test_many_ranks_make_no_full_mesh():
    for (mesh, _), (lazy, leaked) in zip(
        *(run_ranks(3, connections_of_a_new_group, few) for few in (3, 2)), strict=True
    ):
        assert (mesh - lazy, leaked) == (2, False)


@on_ranks(3)
def test_ranks_on_their_own_paths_still_equal_one_process(topology):
    vote._FEW_RANKS = 1
    Pair(Routed(), settings(3), topology).train(own_route)


def one_rank_never_votes(rank):
    vote._FEW_RANKS = 1
    group = vote.vote_group(megazero.Topology(timeout=timedelta(seconds=1)))
    ballot = vote.Vote(group, {})
    if rank == 2:
        threading.Event().wait()
    ballot.cast()


def test_an_absent_rank_is_named_and_not_those_that_pass_its_silence_on():
    assert "stalled: rank 2 " in run_job(4, one_rank_never_votes).headline
