"""What a dry run records is what real ranks do, and what its neighbours expect."""

import time

import pytest

from megazero.cli import main
from megazero.diagnostics.dry_run import dry_run
from megazero.distributed.fake import FakeTopology
from tests.planning.support import GPT, LLAMA, RECIPES, configured, measured_step, planner_for
from tests.ranks import run_ranks

GPT3 = (
    f"--config {RECIPES}/gpt3-175b.yaml --mock-data --tp 8 --pp 16 --zero-stage 1 "
    "--sequence-parallel --global-batch-size 32"
)


def test_a_dry_run_starts_the_operations_that_the_real_rank_does():
    flags = f"{LLAMA} --tp 2 --pp 2 --sequence-parallel --zero-stage 3 --seq-length 16"
    config = configured(flags, 8)
    for rank, (*_, operations) in enumerate(run_ranks(8, measured_step, flags)):
        assert dry_run(config, rank).operations == operations


@pytest.mark.parametrize(
    "flags, ranks",
    [
        (GPT3, 1024),
        (
            f"--config {RECIPES}/llama3-70b.yaml --mock-data --global-batch-size 32 "
            f"--topology {RECIPES.parent}/topologies/tp8-pp4.yaml",
            512,
        ),
    ],
)
def test_the_operations_of_neighbours_pair_up(flags, ranks):
    config = configured(flags, ranks)
    stages = config.layout.pipeline
    stage = ranks // stages
    runs = {rank: dry_run(config, rank) for rank in (0, 1, 8, stage, ranks - stage)}

    def within(group, rank):
        return [operation for operation in runs[rank].operations if operation.group == group]

    for group, neighbour in {"tensor": 1, "data": 8, "world": stage}.items():
        assert within(group, 0) == within(group, neighbour) != []
    assert within("tie", 0) == within("tie", ranks - stage)
    assert bool(within("tie", 0)) == config.model.tied_embeddings

    def exchanged(own, peer):
        """NCCL matches a pair's messages by their order alone, whichever way they go."""
        messages = [m for m in within("pipeline", own * stage) if m.peer == peer]
        return [(own if m.kind == "send" else peer, m.elements, m.dtype) for m in messages]

    assert exchanged(0, 1) == exchanged(1, 0) != []
    assert exchanged(0, stages - 1) == exchanged(stages - 1, 0)


def test_a_rank_of_1024_is_set_up_and_stepped_in_ten_seconds():
    started = time.process_time()  # Other work on the machine does not count.
    dry_run(configured(GPT3, 1024), 517)
    assert time.process_time() - started < 10


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_memory_grows_with_the_sequence_and_not_with_its_square(backend):
    def activations(length):
        flags = f"{LLAMA} --bf16 --kernel-backend {backend} --seq-length {length}"
        run = dry_run(configured(flags, 1), 0)
        return run.peak_bytes - run.state_bytes

    assert activations(32768) / activations(16384) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(
    "layout",
    [
        "--tp 2 --pp 2 --zero-stage 0",
        "--tp 4 --sequence-parallel --zero-stage 2 --recompute-granularity full",
        "--pp 2 --pipeline-schedule interleaved --zero-stage 1 --zero-shard-size 2",
        "--zero-stage 3 --num-layers 40",
        "--tp 2 --zero-stage 1 --optimizer muon --num-layers 8",
    ],
)
def test_the_plan_counts_the_bytes_that_a_dry_run_sends(layout):
    config = configured(f"{GPT} --bf16 --global-batch-size 16 {layout}", 8)
    planned = planner_for(config).estimate(config.layout).bytes_sent
    sent = max(dry_run(config, rank).bytes_sent.total() for rank in (0, 7))
    assert sum(planned.values()) == pytest.approx(sent, rel=0.02)


def test_an_imagined_rank_stands_where_the_order_puts_it():
    layout = configured(f"{GPT} --tp 2 --pp 4 --order tp-pp-dp", 16).layout
    topology = FakeTopology(layout, 13)
    assert (topology.tensor.rank, topology.pipeline.rank, topology.data.rank) == (1, 2, 1)


def test_the_command_reports_one_rank_and_writes_nothing(tmp_path, capsys):
    files = f"--save {tmp_path}/saved --metrics-file {tmp_path}/metrics"
    flags = f"{GPT} {files} --global-batch-size 512 --tp 2 --pp 2 --data-parallel-size 256"
    assert main(f"pretrain {flags} --dry-run --dry-run-rank 1023".split()) == 0
    report = capsys.readouterr().out
    assert "rank 1023 (tensor 1, data 255, pipeline 1) of 1024" in report
    assert "peak memory: " in report
    assert "2 x receive of 16,384 float32, peer 0" in report
    assert not list(tmp_path.iterdir())


def test_a_rank_outside_the_world_is_refused(capsys):
    assert main(f"pretrain {GPT} --nproc 4 --dry-run --dry-run-rank 4".split()) == 2
    assert "a world of 4 has no rank 4" in capsys.readouterr().err
