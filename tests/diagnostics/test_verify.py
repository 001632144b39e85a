"""`megazero verify` passes sound layouts and catches planted faults; `megazero doctor` looks."""

import io
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout

import pytest

from megazero import cli
from megazero.checkpoint import reader
from megazero.config.layout import LayoutConfig, ZeroConfig, local_layout
from megazero.diagnostics import doctor
from megazero.diagnostics.verify import fp32_tolerance
from megazero.distributed.work import Work
from megazero.models.decoder import Decoder
from megazero.tensor_parallel.context import TensorParallel
from megazero.training import resuming
from megazero.zero.gradients import FlatGrads
from megazero.zero.replicated import ReplicatedGradSync
from tests.ranks import run_ranks

MODEL = "--num-layers 24 --hidden-size 2048 --num-attention-heads 16"
TENSOR = "--tensor-model-parallel-size 2"


def test_a_recipe_for_a_thousand_gpus_is_verified_on_eight_local_ranks():
    recipe = "--config examples/recipes/llama3-70b.yaml --topology examples/topologies/tp8-pp4.yaml"
    done = subprocess.run(
        [sys.executable, "-m", "megazero", "verify", *recipe.split(), "--nproc", "1024"],
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "tensor 2 x pipeline 2 x data 2" in done.stdout
    assert "the gradient of layers." in done.stdout
    assert "Worst relative errors in bfloat16" in done.stdout


@pytest.mark.parametrize(
    ("sizes", "shard", "wanted"),
    [((8, 16, 8), None, (2, 2, 2)), ((3, 1, 2), None, (3, 1, 2)), ((1, 1, 96), 24, (1, 1, 8))],
)
def test_shrinking_keeps_every_axis_in_use(sizes, shard, wanted):
    small = local_layout(LayoutConfig(*sizes, zero=ZeroConfig(3, shard)))
    assert (small.tensor, small.pipeline, small.data) == wanted
    assert small.zero.shard_size == (shard and 4)


def no_fault():
    pass


def miss_the_sum_over_replicas():
    FlatGrads.start_replica_sum = lambda _: Work()


def count_copies_twice_in_the_norm():
    ReplicatedGradSync.counted = lambda copies, unit: copies.shard_ranges[unit]


def leave_copies_unsummed():
    ReplicatedGradSync.sum_gradients = lambda *_: None


def key_dropout_by_rank():
    seeds = Decoder._seeds

    def own_seeds(model, batch, numbers):
        batch.seeds.add_(model.parallel.group.rank)
        return seeds(model, batch, numbers)

    Decoder._seeds = own_seeds


def miss_a_tensor_parallel_reduction():
    TensorParallel.reduce = lambda parallel, partial: partial


def forget_the_moments_on_resume():
    resuming.load_state = lambda checkpoint, state, *_, **__: reader.load_state(checkpoint, state)


def verify_with(plant, flags):
    plant()
    return cli.main(["verify", *f"{MODEL} {flags}".split()])


@pytest.mark.parametrize(
    ("plant", "flags", "status"),
    [
        (no_fault, f"{TENSOR} --sequence-parallel --fp16 --reset-attention-mask", 0),
        (miss_the_sum_over_replicas, "", 1),
        (count_copies_twice_in_the_norm, TENSOR, 1),
        (leave_copies_unsummed, "--pipeline-model-parallel-size 2", 1),
        (key_dropout_by_rank, TENSOR, 1),
        (miss_a_tensor_parallel_reduction, TENSOR, 1),
        (forget_the_moments_on_resume, "--zero-stage 3", 1),
    ],
)
def test_verify_fails_on_every_rank_just_when_a_fault_is_planted(plant, flags, status, tmp_path):
    assert run_ranks(2, verify_with, plant, f"{flags} --save {tmp_path}") == [status, status]
    assert not list(tmp_path.iterdir())


def test_only_another_kernel_widens_the_tolerance():
    names = {"norm": "torch", "tp_overlap": "3 rounds"}
    assert (fp32_tolerance(names), fp32_tolerance(names | {"rope": "triton"})) == (1e-5, 1e-4)


def doctor_with_a_slow_rank():
    fastest = doctor._fastest

    def slow_on_rank_one(work, device, group):
        slow = group.name == "world" and group.rank == 1
        return fastest(lambda: (work(), time.sleep(0.25 * slow)), device, group)

    doctor._fastest = slow_on_rank_one
    doctor._kernels = lambda *_: []
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(out):
        return cli.main(["doctor", *TENSOR.split()]), out.getvalue()


def test_doctor_times_each_group_and_names_a_slow_rank():
    status, report = run_ranks(4, doctor_with_a_slow_rank)[0]
    assert status == 1
    assert "tensor groups" in report
    assert "data groups" in report
    assert "rank 1 (tensor 1, data 0, pipeline 0)" in report.rpartition("slow matrix products")[2]


def test_doctor_tries_each_kernel_backend(capsys):
    assert cli.main(["doctor"]) == 0
    lines = {line[:18].strip(): line[18:] for line in capsys.readouterr().out.splitlines()}
    assert lines["torch kernels"] == "pass"
    assert lines["triton kernels"].startswith("pass")
    assert lines["apex kernels"].startswith("not available")
    assert "torch 2." in lines["versions"]
