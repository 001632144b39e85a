"""No slip destroys earlier work."""

import errno
import fcntl
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

from megazero.checkpoint import series
from megazero.checkpoint.lock import FolderLock
from tests.checkpoint.runs import assert_same_state
from tests.training.operations import runs
from tests.training.operations.runs import (
    MODEL,
    RUN,
    column,
    held,
    metrics,
    newest,
    snapshot,
    start,
)

NO_LOAD = RUN.replace("--load run", "")


def only_aside(folder):
    (aside,) = (folder / "run/set-aside").iterdir()
    return aside


def test_a_forgotten_load_sets_the_old_run_aside_and_it_can_be_had_back(folder):
    start(folder, f"{NO_LOAD} --save whole --metrics-file whole.jsonl")
    start(folder, f"{NO_LOAD} --save-interval 3 --exit-interval 7")
    old, lines, run_id = snapshot(folder / "run"), metrics(folder), runs.run_id(folder / "run")
    output = start(folder, f"{NO_LOAD} --save-interval 3 --exit-interval 4").output
    aside = only_aside(folder)
    assert held(folder / "run") == [3, 4] and column(folder, "iteration") == [1, 2, 3, 4]
    assert snapshot(aside).items() >= old.items() and metrics(aside) == lines
    assert f"--load {aside.relative_to(folder)}" in output and "up to iteration 7" in output

    start(folder, f"{RUN} --load {aside} --metrics-file {aside}/metrics.jsonl")
    assert metrics(aside) == metrics(folder, "whole.jsonl")
    assert runs.run_id(folder / "run") == run_id
    assert_same_state(newest(folder / "run"), newest(folder / "whole"))


def test_a_new_run_keeps_the_metrics_of_the_last_even_without_save(folder):
    flags = f"{MODEL} --train-data-path a --metrics-file metrics.jsonl"
    start(folder, f"{flags} --train-iters 3")
    output = start(folder, f"{flags} --train-iters 1").output
    (kept,) = folder.glob("metrics.jsonl.*")
    assert column(folder, "iteration", kept.name) == [1, 2, 3] and kept.name in output


def test_a_resume_after_a_crash_sets_nothing_aside(folder):
    crash = runs.signalled(6, signal.SIGKILL)
    start(folder, f"{RUN} --save-interval 3", hook=crash, status=None)
    assert (folder / "run/.megazero-lock").exists()  # A dead job's lock stops nobody.
    start(folder, f"{RUN} --save-interval 3")
    names = {path.name for path in (*folder.glob("metrics*"), *(folder / "run").iterdir())}
    assert {name for name in names if "iter" not in name} == {"metrics.jsonl"}


def wait_for_the_test(_):
    Path("waiting").touch()
    while not Path("go").exists():
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--metrics-file other.jsonl", "another job is saving to --save"),
        ("--save other", "another job is writing --metrics-file"),
    ],
)
def test_a_second_job_is_refused_while_the_first_lives(folder, flags, message):
    hook, outcomes = (runs.around_step, 4, 0, wait_for_the_test), []
    first = threading.Thread(
        target=lambda: outcomes.append(start(folder, f"{RUN} --save-interval 2", hook=hook))
    )
    first.start()
    try:
        while first.is_alive() and not (folder / "waiting").exists():
            time.sleep(0.01)
        (folder.parent / "twin").symlink_to(folder)  # The same folder, with a record of its own.
        before = snapshot(folder)
        assert message in start(folder.parent / "twin", f"{RUN} {flags}", ranks=2, status=2).output
        assert snapshot(folder) == before
    finally:
        (folder / "go").touch()
        first.join()
    assert list(outcomes[0].steps) == column(folder, "iteration") == list(range(1, 11))


def test_a_file_system_without_locks_gets_a_notice(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    lock = FolderLock(tmp_path)
    assert "cannot be locked (No locks available)" in lock.acquire()[0]
    lock.release(refused=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("last_good", "flags", "status", "left"),
    [
        (8, "--keep-checkpoints 2", 1, [4, 8, 12, 16]),
        (
            7,
            "--keep-checkpoints 1 --async-save",
            1,
            [4, 8, 12, 16],
        ),  # 8 is spoilt, and looks sound.
        (7, "--keep-checkpoints 1 --exit-interval 8", 0, [4, 8]),
        (30, "--keep-checkpoints 1", 0, [20]),
    ],
)
def test_pruning_keeps_the_last_good_checkpoint(folder, last_good, flags, status, left):
    flags = f"{RUN} --train-iters 20 --save-interval 4 {flags}"
    start(folder, flags, ranks=2, hook=runs.poisoned(last_good + 1), status=status)
    assert held(folder / "run") == left


@pytest.mark.parametrize(
    ("keep", "left"), [("", [4, 8, 11]), ("--keep-checkpoints 2", [4, 8, 10, 11])]
)
def test_retained_checkpoints_stay(folder, keep, left):
    start(folder, f"{RUN} --train-iters 11 --save-interval 2 --save-retain-interval 4 {keep}")
    assert held(folder / "run") == left


def test_a_retain_interval_that_no_save_meets_is_refused(folder):
    output = start(folder, f"{RUN} --save-interval 4 --save-retain-interval 6", status=2).output
    assert "not a multiple of --save-interval 4; use 8" in output


def disk_with(free):
    usage = shutil.disk_usage(".")._replace(free=free)
    shutil.disk_usage = lambda _: usage


def quota_of(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ((disk_with, 50_000), "48.8 KiB free, and a checkpoint takes 54."),
        ((quota_of, 9000), "large"),
    ],
)
def test_a_disk_that_cannot_take_a_checkpoint_is_refused_at_once(folder, hook, message):
    before = snapshot(folder)
    outcome = start(folder, f"{RUN} --save new/run", hook=hook, status=2)
    assert message in outcome.output and not outcome.steps and snapshot(folder) == before


def test_a_disk_that_will_fill_up_gets_a_notice(folder):
    output = start(folder, f"{RUN} --save-interval 2", hook=(disk_with, 200_000)).output
    assert "room for 3 checkpoints of 54." in output and "may need 5" in output
    size = sum(path.stat().st_size for path in newest(folder / "run").folder.glob("*.safetensors"))
    assert 54 < size / 1024 < 66  # With the shards' headers.


def test_a_pointer_that_was_set_back_by_hand_loses_nothing(folder):
    start(folder, f"{RUN} --save-interval 2 --exit-interval 6")
    (folder / "run" / series.POINTER).write_text("2")
    start(folder, f"{RUN} --save-interval 2 --exit-interval 4")
    assert held(folder / "run") == [2, 4] and held(only_aside(folder)) == [4, 6]
    assert newest(only_aside(folder)).folder.name == "iter_0000006"
