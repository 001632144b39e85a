"""The search against an exhaustive one, and the time model against what is known."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.plan_accuracy import megatron_table
from megazero.config.gpus import find_gpu
from megazero.config.layout import LayoutConfig, RecomputeConfig, ZeroConfig
from megazero.planning import shares
from megazero.planning.cluster import Cluster
from megazero.planning.memory import fullest_rank
from megazero.planning.request import read_request
from megazero.planning.search import Planner
from megazero.planning.timing import TimeModel
from tests.config.test_examples import FOLDER, PLANNED
from tests.planning.support import configured

MODEL = (
    "--num-layers 12 --hidden-size 4096 --num-attention-heads 32 --seq-length 4096 "
    "--vocab-size 32000 --bf16"
)
ONE_RANK = LayoutConfig().sizes


def planner(flags, gpus, **figures):
    cluster = replace(Cluster.of(find_gpu("a100-80gb"), gpus, "bfloat16"), **figures)
    return Planner(read_request(f"{MODEL} {flags}".split(), gpus), cluster)


@pytest.mark.parametrize("memory_gib, network_speed", [(79, 20), (9, 20), (16, 1)])
def test_no_layout_that_fits_beats_the_first_choice(memory_gib, network_speed):
    figures = {"memory_gib": memory_gib, "network_speed": network_speed, "gpus_per_node": 4}
    search = planner("--global-batch-size 16", 8, **figures)
    schedules = [("1f1b", 1), ("gpipe", 1), ("zero-bubble", 1), ("interleaved", 3)]
    times = []
    for tensor, pipeline, micro, stage, (schedule, chunks), recompute in itertools.product(
        (1, 2, 4, 8), (1, 2, 4), (1, 2), range(4), schedules, ("none", "full")
    ):
        if tensor * pipeline <= 8 and (pipeline > 1 or schedule == "1f1b"):
            layout = LayoutConfig(
                tensor,
                pipeline,
                8 // tensor // pipeline,
                micro_batch_size=micro,
                sequence_parallel=tensor > 1,
                schedule=schedule,
                chunks=chunks,
                zero=ZeroConfig(stage),
                recompute=RecomputeConfig(recompute),
            )
            if search.fits(layout):
                model = TimeModel(search.shares(layout), search.cluster)
                times.append(model.simulate().seconds)
                assert max(model.in_any_schedule(), model.at_least()) <= times[-1] * (1 + 1e-9)
    best = search.best(5)
    assert best[0].timing.seconds <= min(times) * (1 + 1e-9)
    assert all(each.memory.peak <= search.cluster.usable_bytes for each in best)
    assert [each.timing.seconds for each in best] == sorted(each.timing.seconds for each in best)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble"])
@pytest.mark.parametrize("batch", [24, 27])
def test_a_short_schedule_stands_for_the_whole_one(schedule, batch, monkeypatch):
    search = planner(f"--global-batch-size {batch} --pipeline-schedule {schedule}", 4)
    layout = search.request.layout(ONE_RANK | {"pipeline": 4})
    short = search.estimate(layout)
    monkeypatch.setattr(shares, "_steady_count", lambda _, ranks, count: count)
    whole = search.estimate(layout)
    assert len(short.timing.timeline) < len(whole.timing.timeline) / 2
    assert short.timing.seconds == pytest.approx(whole.timing.seconds, rel=0.03)
    assert short.memory == fullest_rank(search.shares(layout))


def test_the_bubble_of_even_stages_is_the_textbook_one():
    ideal = {"latency_us": 0, "overhead_us": 0, "peer_speed": 1e9, "memory_speed": 1e9}
    search = planner("--global-batch-size 30 --vocab-size 1", 4, **ideal)
    layout = search.request.layout(ONE_RANK | {"pipeline": 4})
    assert search.estimate(layout).timing.bubble == pytest.approx(3 / 30, rel=0.02)
    interleaved = replace(layout, schedule="interleaved", chunks=3)
    assert search.estimate(interleaved).timing.bubble == pytest.approx(1 / 30, rel=0.05)


def test_a_group_that_leaves_its_node_runs_at_the_networks_speed():
    cluster = Cluster(64, 80, 100, 1000, peer_speed=300, network_speed=20, host_speed=25)

    def speed(ranks, stride, **options):
        return cluster.link(ranks, stride, **options).bytes_per_second / 1e9

    assert speed(8, 1) == speed(4, 2) == 300
    assert speed(8, 8) == speed(3, 1) == speed(16, 1, ring=False) == 20
    assert speed(32, 2) == 4 * 20


def test_the_manual_gives_todays_estimates_of_megatrons_results():
    assert megatron_table() in (Path(__file__).parents[2] / "docs" / "planning.md").read_text()


@pytest.mark.parametrize("topology", PLANNED)
def test_the_shipped_topologies_are_the_plans_first_choices(topology):
    recipe, gpus = PLANNED[topology]
    flags = f"--config {FOLDER}/recipes/{recipe}.yaml"
    cluster = Cluster.of(find_gpu("h100-80gb"), gpus, "bfloat16")
    (best,) = Planner(read_request(flags.split(), gpus), cluster).best(1)
    shipped = f"{flags} --mock-data --topology {FOLDER}/topologies/{topology}.yaml"
    assert configured(shipped, gpus).layout == best.layout


def test_fp8_is_planned_faster_than_bf16_and_muon_a_little_slower_than_adamw():
    def seconds(flags):
        search = planner(f"--global-batch-size 64 --zero-stage 1 {flags}", 8)
        return search.estimate(search.request.layout(ONE_RANK | {"data": 8})).timing.seconds

    assert 1.1 < seconds("") / seconds("--fp8-format e4m3") < 1.5
    assert 1 < seconds("--optimizer muon") / seconds("") < 1.1
    assert seconds("--optimizer muon --muon-fp32") > 1.1 * seconds("")


def test_gathers_in_fp8_are_planned_to_pay_most_on_a_slow_link():
    def seconds(flags):
        flags += " --global-batch-size 8 --sequence-parallel --no-overlap"
        search = planner(flags, 8, peer_speed=1)
        return search.estimate(search.request.layout(ONE_RANK | {"tensor": 8})).timing.seconds

    # Of a pair of linears' five collectives, two carry half as much.
    assert seconds("--fp8-format e4m3") / seconds("") == pytest.approx(0.8, abs=0.03)


def test_cutting_is_planned_where_it_hides_more_than_it_costs_the_host():
    def seconds(flags, **figures):
        search = planner(f"--global-batch-size 8 --sequence-parallel {flags}", 8, **figures)
        return search.estimate(search.request.layout(ONE_RANK | {"tensor": 8})).timing.seconds

    assert seconds("--tp-comm-overlap", overhead_us=0) == seconds("", overhead_us=0)
    assert seconds("", overhead_us=0) < 0.9 * seconds("--no-overlap", overhead_us=0)
    assert seconds("--tp-comm-overlap", overhead_us=100) > seconds("", overhead_us=100)
