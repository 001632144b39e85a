"""pretrain_gpt.py as users start it."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr

import pytest

from megazero import cli
from tests.data.helpers import random_documents, write_dataset
from tests.ranks import free_port, run_ranks
from tests.training.harness import GPT, RUN, layout

SHORT = f"{RUN} {GPT} --train-iters 4 --micro-batch-size 3 --eval-iters 1 --eval-interval 2"
LOG_LINE = (
    r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\] iteration        4/       4 \|"
    r" consumed samples:           48 \| elapsed time per iteration \(ms\): [\d.]+ \|"
    r" learning rate: 1\.000000E-02 \| global batch size:    12 \| lm loss: (\d\.\d{6}E\+00) \|"
    r" loss scale: 1\.0 \| grad norm: \d+\.\d{3} \| number of skipped iterations:   0 \|"
    r" number of nan iterations:   0 \|\n"
)


def start(launcher, flags):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher.split(), *flags.split()]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def test_torchrun_and_the_local_launcher_give_one_run(tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    launchers = {
        f"{torchrun} --master-port {free_port()} -m megazero pretrain": layout(zero=3),
        "pretrain_gpt.py": f"{layout(tp=2, pp=2)} --order pp-dp-tp",
    }
    runs = []
    for launcher, flags in launchers.items():
        metrics = tmp_path / f"{len(runs)}.jsonl"
        done = start(launcher, f"{SHORT} {flags} --log-interval 2 --metrics-file {metrics}")
        assert done.returncode == 0, done.stderr
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
        (logged,) = re.findall(LOG_LINE, done.stdout)
        assert float(logged) == pytest.approx((lines[2]["loss"] + lines[3]["loss"]) / 2, rel=1e-6)
        assert [line["iteration"] for line in lines] == [1, 2, 3, 4]
        assert ["validation_loss" in line for line in lines] == [False, True, False, True]
        assert " validation loss at iteration 4 on test set | lm loss value: " in done.stdout
        runs.append(lines)
    for first, second in zip(*runs, strict=True):
        assert first["peak_memory_bytes"] > 0
        assert first["tokens_per_second"] == pytest.approx(12 * 12 / first["step_seconds"])
        for key in first.keys() - {"step_seconds", "tokens_per_second", "peak_memory_bytes"}:
            assert first[key] == pytest.approx(second[key], rel=1e-5), key


@pytest.mark.parametrize(
    ("flags", "numbers"),
    [
        ("--tensor-model-parallel-size 8", "--num-attention-heads 12 is not divisible by"),
        ("--pipeline-model-parallel-size 4", "--num-layers 3 is less than"),
        ("--nproc 5 --tensor-model-parallel-size 2", "world size 5"),
        ("--nproc 8", "12"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_any_rank_starts(
    flags, numbers, capsys, monkeypatch
):
    monkeypatch.setattr("megazero.distributed.launcher.launch", pytest.fail)
    assert cli.main(["pretrain", *f"{SHORT} {flags}".split()]) == 2
    message = capsys.readouterr().err
    assert numbers in message
    assert "Traceback" not in message
    assert "--pipeline-model-parallel-size" in message.splitlines()[-1]  # One that would work.


def test_a_pipeline_on_gpus_over_gloo_is_refused(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert cli.main(f"pretrain {SHORT} {layout(pp=2)} --distributed-backend gloo".split()) == 2
    assert "gloo cannot send between GPUs" in capsys.readouterr().err


def test_what_every_rank_finds_wrong_is_said_once(tmp_path):
    precious = tmp_path / "notes.txt"
    precious.write_text("not metrics\n")
    done = start("pretrain_gpt.py", f"{SHORT} --nproc 2 --metrics-file {precious}")
    assert done.returncode == 2
    assert done.stderr.count("holds something other than metrics") == 1
    assert "Traceback" not in done.stderr
    assert precious.read_text() == "not metrics\n"


def start_with_own_flags(flags, own):
    with redirect_stderr(io.StringIO()) as errors:
        status = cli.main(f"pretrain {flags} {own[int(os.environ['RANK'])]}".split())
    return status, errors.getvalue()


def test_ranks_with_different_settings_are_refused_by_flag():
    for status, message in run_ranks(2, start_with_own_flags, SHORT, ["", "--clip-grad 2"]):
        assert status == 2
        assert "--clip-grad is 1.0 on rank 0, and 2.0 on rank 1" in message


@pytest.mark.parametrize(("seeds", "status"), [((0, 0), 0), ((0, 1), 2)])
def test_each_rank_may_have_its_own_copy_of_the_data_if_the_copies_are_equal(
    seeds, status, tmp_path
):
    own = [
        f"--data-path {write_dataset(tmp_path / str(rank), random_documents(60, seed))}"
        for rank, seed in enumerate(seeds)
    ]
    flags = f"{SHORT.replace('--mock-data', '')} --tokenizer-type NullTokenizer --eval-iters 0"
    for found, message in run_ranks(2, start_with_own_flags, flags, own):
        assert found == status
        assert ("differs from rank 0's" in message) == bool(status)


def test_help_and_refusals_do_not_load_torch():
    for flags in ("--help", f"{SHORT} --tensor-model-parallel-size 8"):
        imports = start("-X importtime pretrain_gpt.py", flags).stderr
        assert "megazero.config.flags" in imports
        assert not re.search(r"\| +torch$", imports, re.MULTILINE)
