"""Ranks find each other in a store that holds the keys of earlier attempts."""

import os
import random
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist  # noqa: TID251
from torch.distributed.launcher.api import LaunchConfig, elastic_launch  # noqa: TID251

from megazero.distributed import attempt
from megazero.distributed.attempt import Attempt
from megazero.distributed.rendezvous import host_store, init_distributed
from megazero.distributed.topology import Topology
from megazero.distributed.watchdog.monitor import STALLED_STATUS
from tests.distributed.watchdog.jobs import run_job
from tests.ranks import run_ranks


def test_no_rank_sets_out_without_the_others_wherever_earlier_attempts_died():
    for seed in range(200):
        chance, store, used = random.Random(seed), dist.HashStore(), set()
        for is_last in (False, False, False, True):
            size, ranks, agreed = chance.choice((2, 3)), {}, set()
            for _ in range(200 if is_last else chance.randrange(12)):
                rank = chance.randrange(size)
                if rank not in ranks:
                    ranks[rank] = Attempt(store, rank, size)
                elif rank not in agreed and ranks[rank].poll():
                    agreed.add(rank)
                    assert len(ranks) == size
                    assert {other.number for other in ranks.values()} == {ranks[rank].number}
                    assert (size, ranks[rank].number) not in used
            used |= {(size, ranks[rank].number) for rank in agreed}
        assert len(agreed) == size


def test_a_rank_that_restarts_twice_meets_one_that_has_waited_all_along():
    store = dist.HashStore()
    waiting, _, last = (Attempt(store, rank, 2) for rank in (0, 1, 1))
    assert [rank.poll() for rank in (waiting, last, waiting, last)] == [False, False, True, True]


def test_a_rank_is_missing_even_if_its_predecessor_left_a_seat_taken():
    store = dist.HashStore()
    Attempt(store, 0, 2)
    waiting = Attempt(store, 1, 2)
    assert (waiting.poll(), waiting.missing()) == (False, [0])


def _join_without(rank, absent):
    attempt.START_UP_SECONDS = 0
    if rank not in absent:
        init_distributed(timeout=timedelta(seconds=1))


@pytest.mark.parametrize(("absent", "launcher_hosts"), [(0, True), (1, False)])
def test_a_rank_that_never_joins_is_named(absent, launcher_hosts):
    outcome = run_job(2, _join_without, [absent], launcher_hosts=launcher_hosts)
    assert outcome.headline.startswith(f"megazero: stalled: rank {absent} has not joined the job")
    assert outcome.statuses[1 - absent] == STALLED_STATUS


def _count_ranks_in_own_group(attempt_name):
    """The script sees to its own keys, but its watchdog's lie beside the last attempt's."""
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(attempt_name, store), rank=rank, world_size=size
    )
    dist.distributed_c10d._get_default_store = lambda: store
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
    topology = Topology()
    checks = topology.watchdog._monitor._checks
    while 1 - rank not in checks._joined:  # Until it has read the other's heartbeat.
        time.sleep(0.05)
    return checks._store.add(f"mark/{rank}", 1)


def test_the_watchdogs_of_a_scripts_own_group_meet_on_fresh_keys():
    with host_store(2) as environment:
        for name in ("first", "second"):
            assert run_ranks(2, _count_ranks_in_own_group, name, environment=environment) == [1, 1]


def _work(folder, node):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Not the agent's handler.
    started = folder / f"started{node}"
    is_first = not started.exists()
    started.touch()
    names = Topology().world.all_gather_object(node)
    if is_first and node == 0:  # Its agent finds it healthy, and restarts it for the other's sake.
        (folder / "healthy").touch()
        time.sleep(120)
    while not (folder / "healthy").exists():
        time.sleep(0.05)
    if is_first:
        os._exit(1)
    return os.environ["TORCHELASTIC_RESTART_COUNT"], sorted(names)


def _run_agent(folder):
    """What `torchrun` does, but that it forks its workers, which saves their imports."""
    config = LaunchConfig(
        min_nodes=2,
        max_nodes=2,
        nproc_per_node=1,
        run_id="job",
        rdzv_backend="c10d",
        rdzv_endpoint=f"127.0.0.1:{os.environ['MASTER_PORT']}",
        rdzv_configs={"is_host": os.environ["RANK"] == "0"},
        local_addr="127.0.0.1",
        max_restarts=1,
        start_method="fork",
    )
    (result,) = elastic_launch(config, _work)(folder, int(os.environ["RANK"])).values()
    return result


def test_the_ranks_of_two_agents_meet_with_different_restart_counts(tmp_path):
    results = run_ranks(2, _run_agent, tmp_path, environment={"TMPDIR": str(tmp_path)})
    assert results == [("0", [0, 1]), ("1", [0, 1])]
