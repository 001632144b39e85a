"""`megazero plan`, as a user calls it."""

import re
import time
from xml.etree import ElementTree

import pytest

from megazero.cli import main
from megazero.config.parse import parse_run
from tests.planning.support import RECIPES

MODEL = (
    "--num-layers 24 --hidden-size 4096 --num-attention-heads 32 --seq-length 2048 "
    "--vocab-size 32000 --global-batch-size 64 --bf16"
)
H100S = "--gpus 16 --gpu h100-80gb"
TRAINING = "--mock-data --lr 1e-4 --train-iters 10"


@pytest.fixture
def plan(capsys):
    def run(flags, status=0):
        code = main(["plan", *flags.split()])
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    return run


def row(report, name):
    line = next(line for line in report.splitlines() if line.strip().startswith(name))
    return re.split(r"\s{2,}", line.strip())[1:]


def best_layout(report):
    flags = re.search("best: (.*)", report)[1]
    return parse_run(f"{MODEL} {TRAINING} {flags}".split()).config.layout


@pytest.mark.parametrize("suffix", ["yaml", "json", "toml"])
def test_the_topology_file_gives_the_trainer_the_best_layout(plan, tmp_path, suffix):
    file = tmp_path / "new" / f"best.{suffix}"
    report = plan(f"{MODEL} --gpus 16 --gpu a100-40gb --memory-gib 12 --no-overlap --output {file}")
    layout = parse_run(f"{MODEL} {TRAINING} --topology {file}".split(), world_size=16).config.layout
    assert layout == best_layout(report)
    assert row(report, "TP x PP")[0] == f"{layout.tensor} x {layout.pipeline} x {layout.data}"
    assert not layout.zero.overlap
    assert row(report, "optimizer")[0].endswith("iB")


def test_layout_flags_stay_as_given(plan, tmp_path):
    (tmp_path / "fixed.yaml").write_text("tp: 2\nmicro_batch_size: 2\n")
    fixed = "--zero-stage 2 --num-layers-per-virtual-pipeline-stage 3 --recompute-activations"
    report = plan(f"{MODEL} {H100S} --topology {tmp_path}/fixed.yaml {fixed}")
    assert sorted(row(report, "TP x PP")) == ["2 x 2 x 4", "2 x 4 x 2"]
    assert sorted(row(report, "schedule")) == ["interleaved 2", "interleaved 4"]
    assert row(report, "ZeRO stage") == row(report, "micro-batch") == ["2", "2"]
    assert row(report, "recomputation") == ["selective"] * 2


def test_a_deepspeed_file_fixes_its_stage_and_gives_the_batch(plan, tmp_path):
    file = tmp_path / "ds.json"
    file.write_text('{"train_batch_size": 32, "zero_optimization": {"stage": 3}}')
    model = MODEL.replace("--global-batch-size 64", "")
    report = plan(f"{model} {H100S} --deepspeed_config {file}")
    assert "steps of 32 x 2048" in report
    assert best_layout(report).zero.stage == 3


def test_days_follow_from_the_step_time(plan):
    report = plan(f"{MODEL} {H100S} --train-iters 864000 --top 1")
    (seconds,), (days,) = row(report, "step time"), row(report, "days to train")
    assert float(days) == pytest.approx(10 * float(seconds.removesuffix(" s")), rel=0.01)


def test_given_figures_stand_in_for_a_name(plan):
    figures = "--memory-gib 80 --memory-speed 1e9 --peer-speed 1e9 --latency-us 0 --overhead-us 0"
    report = plan(f"{MODEL} --gpus 4 --teraflops 100 {figures}")
    assert 85 < float(row(report, "TFLOP/s per GPU")[0]) < 100  # Attention is slower than products.


def test_the_picture_shows_every_pass_in_its_ranks_row(plan, tmp_path):
    file = tmp_path / "schedule.svg"
    plan(f"{MODEL} {H100S} --pp 4 --pipeline-schedule zero-bubble --svg {file}")
    boxes = {
        box[0].text: {key: float(box.get(key)) for key in ("x", "y", "width")}
        for box in ElementTree.parse(file).iterfind("{*}rect")
        if len(box)
    }
    assert boxes.keys() == {f"{k}{m}@{s}" for k in "FBW" for m in range(8) for s in range(4)}
    first, second = boxes["F0@0"], boxes["F0@1"]
    assert second["x"] == pytest.approx(first["x"] + first["width"], abs=0.02)
    assert first["y"] == boxes["W7@0"]["y"] < second["y"]


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--gpus 2 --gpu a100-40gb", ["a100-80gb", "--offload-optimizer", "--gpus 4"]),
        ("--gpus 8 --gpu a100-40gb --dp 8 --zero-stage 0", ["leaving out"]),
        ("--gpus 29 --gpu h200", ["not divisible", "--gpus 28"]),
    ],
)
def test_when_nothing_fits_it_says_what_would(plan, flags, expected):
    message = plan(f"{MODEL} {flags}", status=2)
    assert all(part in message for part in expected), message
    for remedy in re.findall(r"^  - (--.*)", message, re.MULTILINE):
        plan(f"{MODEL} {flags} {remedy}")


@pytest.mark.parametrize(
    "flags, expected",
    [
        (f"{MODEL} --gpu h200", "--gpus"),
        (f"{MODEL} --gpus 0 --gpu h200", "whole number"),
        (f"{MODEL} --gpus 8 --gpu h1000", "unknown --gpu 'h1000'; use a100-40gb"),
        (f"{MODEL} --gpus 16 --teraflops 9", "--peer-speed and --network-speed"),
        (f"{MODEL} {H100S} --peer-speed nan", "from 1e-30 to 1e30"),
        (f"{MODEL} {H100S} --tp 3", "not divisible"),
        (f"{MODEL} {H100S} --tp two", "whole number"),
        (f"{MODEL} {H100S} --order tp-dp", "tp, dp and pp"),
        (f"{MODEL} {H100S} --nproc 4", "--nproc 4"),
        (f"{MODEL} {H100S} --zero-stag 1", "did you mean --zero-stage"),
        (f"{MODEL} {H100S} --output {RECIPES}", "cannot write"),
        (f"{H100S} --seq-length 8", "--num-layers is required"),
        (f"{MODEL.replace('--global-batch-size 64', '')} {H100S}", "--global-batch-size"),
    ],
)
def test_bad_input_gets_a_short_refusal(plan, flags, expected):
    assert expected in plan(flags, status=2)


def test_6144_gpus_are_searched_in_seconds(plan):
    model = "--num-layers 112 --hidden-size 18432 --num-attention-heads 144 --seq-length 4096"
    started = time.process_time()  # Other work on the machine does not count.
    report = plan(f"{MODEL} {model} --global-batch-size 3072 --gpus 6144 --gpu h100-80gb")
    assert time.process_time() - started < 5
    assert row(report, "TP x PP")[0].startswith("8 x")
