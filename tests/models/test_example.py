"""examples/custom_model.py, as its reader would use it."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import megazero
from megazero.diagnostics.dry_run import dry_run
from megazero.planning.memory import MemoryModel
from tests.models.commands import lines_of, run
from tests.planning.support import configured, planner_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_model.py"
CODE = f"--model {EXAMPLE}:spec --dataset {EXAMPLE}:dataset"
FLAGS = (
    "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --position-embedding-type rope "
    "--vocab-size 8 --seq-length 8 --micro-batch-size 16 --global-batch-size 32 --lr 5e-3 "
    "--train-iters 150 --hidden-dropout 0 --attention-dropout 0 --eval-iters 1"
)


def test_it_is_short_and_uses_public_names_only():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) < 150
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("megazero"):
            assert node.module == "megazero.nn"
            assert {name.name for name in node.names} <= set(megazero.nn.__all__)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "megazero":
            assert node.attr in megazero.__all__


def test_it_passes_verify_in_a_3d_layout_with_zero_3(tmp_path):
    flags = f"{CODE} {FLAGS} --tp 2 --pp 2 --dp 2 --zero-stage 3 --attention-dropout 0.1"
    assert "This layout computes what one" in run(tmp_path, f"verify {flags}", ranks=8)


def test_as_a_script_it_learns_to_sort_through_a_resume_in_another_layout(tmp_path):
    kept = "--save run --load run --metrics-file metrics.jsonl"
    first = [sys.executable, EXAMPLE, *f"{FLAGS} {kept} --tp 2 --exit-interval 10".split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(first, cwd=tmp_path, env=environment, check=True, timeout=200)
    assert "resumed at iteration 10" in run(
        tmp_path, f"pretrain {CODE} {FLAGS} {kept} --pp 2", ranks=2
    )
    lines = lines_of(tmp_path / "metrics.jsonl")
    assert lines[-1]["final_validation_loss"] < lines[0]["loss"] / 4
    assert lines[-1]["metrics"]["stream_penalty"] > 0
    generate = f"generate --load run --model {EXAMPLE}:spec --temperature 0 --max-new-tokens 3"
    assert run(tmp_path, f"{generate} --prompt '5 1 3 7'").split() == list("5137135")
    assert "--dataset (train)" in run(tmp_path, f"samples {CODE} {FLAGS} {kept} --iteration 7")


LARGE = (
    f"{CODE} --num-layers 8 --hidden-size 2048 --num-attention-heads 16 --num-key-value-heads 4 "
    "--position-embedding-type rope --vocab-size 32000 --seq-length 4096 --micro-batch-size 2 "
    "--global-batch-size 16 --lr 1 --train-iters 1 --bf16 --tp 2 --pp 2"
)


@pytest.mark.parametrize(
    "flags",
    ["--zero-stage 3", "--sequence-parallel --pipeline-schedule zero-bubble --zero-stage 1"],
)
@pytest.mark.parametrize("rank", [0, 7])
def test_its_plan_is_within_a_tenth_of_its_dry_run(flags, rank):
    config = configured(f"{LARGE} {flags}", 8)
    planned = MemoryModel(planner_for(config).shares(config.layout)).of_rank(rank // 4)
    measured = dry_run(config, rank)
    state = planned.weights + planned.gradients + planned.optimizer
    assert state == pytest.approx(measured.state_bytes, abs=2**23)  # The rotary table.
    assert planned.peak - state == pytest.approx(
        measured.peak_bytes - measured.state_bytes, rel=0.1
    )


def test_its_plan_prices_the_gate_and_counts_the_bytes_sent():
    own = configured(f"{LARGE} --zero-stage 1", 8)
    usual = configured(f"{LARGE.replace(CODE, '--mock-data')} --zero-stage 1", 8)
    ours, theirs = (planner_for(config).estimate(config.layout) for config in (own, usual))
    assert 1.03 < ours.timing.seconds / theirs.timing.seconds < 1.25  # 10% more matmul in a block.
    sent = max(dry_run(own, rank).bytes_sent.total() for rank in (0, 7))
    assert sum(ours.bytes_sent.values()) == pytest.approx(sent, rel=0.1)
