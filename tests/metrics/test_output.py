"""Standard output, the terminal, the metrics file and the profiler."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from megazero.config.units import in_units
from megazero.metrics.summary import summarize
from tests.metrics.runs import TINY, lines_with, metrics, print_to, run, write_counting
from tests.ranks import run_ranks
from tests.training.harness import GPT, make_trainer, own_batches, weights

ROOT = Path(__file__).parents[2]
LOG_LINE = re.compile(
    r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\] iteration ([ \d]{8})/ {7}6 \|"
    r" consumed samples: ([ \d]{12}) \| elapsed time per iteration \(ms\): \d+\.\d \|"
    r" learning rate: (\d\.\d{6}E[-+]\d\d) \| global batch size: {5}4 \| lm loss: (\S{12}) \|"
    r" loss scale: 1\.0 \| grad norm: (\d+\.\d{3}) \| number of skipped iterations: {3}0 \|"
    r" number of nan iterations: {3}0 \|"
)


def test_a_pipe_gets_the_summary_and_megatrons_lines_once(tmp_path):
    flags = "--train-iters 6 --log-interval 3 --pp 2 --distributed-backend nccl"
    output, lines = run(tmp_path, flags, ranks=2), metrics(tmp_path)
    subjects = [line.split(": ")[1] for line in output.splitlines()[:6]]
    assert subjects == ["layout", "parameters", "batch", "dataset 1", "memory", "kernels"]
    assert "2 x CPU: tensor 1 x pipeline 2 x data 1" in output
    assert len(lines_with("running on gloo", output)) == 1
    assert "\x1b" not in output

    found = [LOG_LINE.fullmatch(line).groups() for line in lines_with("] iteration", output)]
    for fields, (first, last) in zip(found, [(0, 1), (0, 3), (3, 6)], strict=True):
        iteration, samples, rate, loss, norm = map(float, fields)
        assert (iteration, samples) == (last, 4 * last)
        assert rate == pytest.approx(0.01 * (1 - last / 6))  # The next update's.
        assert loss == pytest.approx(sum(x["loss"] for x in lines[first:last]) / (last - first))
        assert norm == round(lines[last - 1]["grad_norm"], 3)


def summary_and_truth(flags):
    trainer = make_trainer(f"{GPT} {flags}")
    summary = summarize(trainer)
    trainer.step(own_batches(trainer, 0))
    count = sum(tensor.numel() for tensor in weights(trainer).values())
    units = trainer.engine.state.units
    tensors = [t for u in units for t in (u.parameters.shard, u.gradients.shard, *u.state.values())]
    return summary, count, sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize("flags", ["--pp 2", "--zero-stage 1 --bf16", "--zero-stage 3"])
def test_the_summary_counts_what_the_ranks_hold(flags):
    summaries, counts, held = zip(*run_ranks(2, summary_and_truth, flags), strict=True)
    assert summaries[-1].parameters == counts[-1]
    assert summaries[-1].rows["memory"].startswith(f"{in_units(max(held))} per rank")


def test_local_ranks_show_progress_on_the_launchers_terminal(tmp_path):
    write_counting(tmp_path)
    screen, terminal = pty.openpty()
    command = [sys.executable, ROOT / "pretrain_gpt.py", *TINY.split(), "--nproc", "2"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, cwd=tmp_path, stdout=terminal, env=environment) as job:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError), os.fdopen(screen, "rb", buffering=0) as reader:
            while True:  # A terminal ends with an error, not with an empty read.
                shown += reader.read(4096)
    assert job.returncode == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert len(re.findall(r"layout +2 x CPU", text)) == 1
    assert re.search(r"4/4 0:00:00 left\s+loss .* tokens/s", text)
    assert f"iteration 4  loss {metrics(tmp_path)[-1]['loss']:.4f}" in text
    assert "elapsed time per iteration" not in text


def close_the_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    print_to(writer)
    sys.stderr = Path("output.txt").open("a")  # noqa: SIM115


def test_training_outlives_the_reader_of_its_output(tmp_path):
    (notice,) = run(tmp_path, ranks=2, prepare=close_the_pipe).splitlines()
    assert "cannot write standard output: Broken pipe" in notice
    assert len(metrics(tmp_path)) == 4


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_training_outlives_a_full_disk_under_the_metrics_file(tmp_path):
    output = run(tmp_path, "--metrics-file /dev/full", ranks=2)
    assert len(lines_with("cannot write --metrics-file /dev/full: No space left", output)) == 1
    assert len(lines_with("] iteration", output)) == 4


@pytest.mark.parametrize("flag", ["--metrics-file", "--tensorboard-dir"])
def test_a_log_that_cannot_be_opened_is_refused(tmp_path, flag):
    (tmp_path / "file").touch()
    with pytest.raises(AssertionError, match=f"UsageError: cannot write {flag} file/log"):
        run(tmp_path, f"{flag} file/log")


def hide_tensorboard():
    sys.modules["tensorboard"] = None


def test_what_cannot_be_logged_gets_a_notice(tmp_path):
    output = run(tmp_path, "--tensorboard-dir board --profile", prepare=hide_tensorboard)
    assert len(lines_with("--tensorboard-dir has no effect", output)) == 1
    assert len(lines_with("--profile has no effect: it traces iterations 11 to 12", output)) == 1
    assert len(metrics(tmp_path)) == 4


def test_each_stage_traces_just_the_chosen_iterations(tmp_path):
    flags = "--pp 2 --zero-stage 1 --profile --profile-step-start 1 --profile-step-end 3"
    assert len(lines_with("--profile: wrote", run(tmp_path, flags, ranks=4))) == 1
    assert len(list((tmp_path / "profile").iterdir())) == 2
    for rank in (1, 3):
        path = tmp_path / "profile" / f"rank{rank}.iterations2-3.pt.trace.json"
        events = json.loads(path.read_text())["traceEvents"]
        # The weights' gather outlasts a step. If it outlasted the trace, it would corrupt the heap.
        assert all(event.get("args", {}).get("finished", True) for event in events)
        names = [event["name"] for event in events]
        assert [name for name in names if "iteration" in name] == ["iteration 2", "iteration 3"]
        assert "aten::addmm_" in names
