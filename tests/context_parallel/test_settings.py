"""Flags, refusals and plans."""

import pytest

from megazero.config.gpus import find_gpu
from megazero.planning.cluster import Cluster
from megazero.planning.request import read_request
from megazero.planning.search import Planner
from tests.config.runs import config, parse, refusal
from tests.planning.support import RECIPES


@pytest.mark.parametrize("kinds", ["p2p", "a2a+p2p", "a2a p2p a2a"])
def test_megatrons_ring_kinds_run_as_the_all_gather_with_a_notice(kinds):
    run = parse(f"--cp 2 --cp-comm-type {kinds}")
    assert run.config.layout.context_kind == "all_gather"
    assert any("runs as all_gather" in notice for notice in run.notices)


def test_zero_shards_over_data_and_context():
    layout = config("--cp 2 --zero-stage 3 --zero-shard-size 6 --order dp-tp-cp-pp").layout
    assert (layout.data, layout.zero_size, layout.order) == (3, 6, "dp-tp-cp-pp")
    assert (
        config("--nproc 8 --cp 4 --num-distributed-optimizer-instances 2").layout.zero.shard_size
        == 4
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--cp 5 --cp-comm-type a2a",
            "rank's 12 heads by --context-parallel-size 5; use all_gather",
        ),
        ("--cp 3 --nproc 4", "x --context-parallel-size 3 = 3; start a multiple of 3 ranks"),
        ("--cp 2 --dp 2 --zero-stage 1 --zero-shard-size 3", "x --context-parallel-size = 4"),
        ("--cp 3 --model examples.custom_model:spec", "own layers get no padding; use 18"),
    ],
)
def test_what_cannot_work_is_refused_with_flags_that_can(flags, message):
    problem = refusal(flags)
    assert message in problem
    if "A layout that works" in problem:
        config(f"{flags} {problem.rpartition(': ')[2]}")


def test_the_plan_searches_the_size_and_chooses_the_kind():
    def best(flags, gpus):
        request = read_request(f"--config {RECIPES}/llama3-8b-128k.yaml {flags}".split(), gpus)
        cluster = Cluster.of(find_gpu("h100-80gb"), gpus, "bfloat16")
        return Planner(request, cluster).best(1)[0].layout

    assert best("--seq-length 1048576 --max-position-embeddings 1048576", 64).context > 1
    # With a key head for every query head, gathering them sends the most.
    assert best("--tp 1 --cp 8 --num-query-groups 32", 8).context_kind == "a2a"
    assert best("--tp 1 --cp 64", 64).context_kind == "all_gather"  # There are 32 heads.
