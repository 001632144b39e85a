"""Every way of stopping a real run ends well. A rank is held, so no test races the run."""

import os
import re
import signal
import threading
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2

import pytest

import megazero
from megazero.distributed.signals import STOP_SIGNALS
from tests.distributed.live_job import EVALUATING, FLAGS, PRETRAIN, SAVING, LiveJob
from tests.ranks import free_port, run_ranks

LOCAL = f"{SAVING} --nproc 2"


@pytest.fixture
def job(tmp_path):
    with LiveJob(tmp_path) as job:
        yield job


def assert_saves_and_stops(job, number):
    job.says(f"asked to stop by {number.name}: saving")  # While the step cannot end.
    job.release()
    assert set(job.statuses()) == {0}, job.output
    assert job.saved == [3]
    assert job.output.count("asked to stop") == 1
    assert job.output.count(f"stopped at iteration 3 by {number.name}") == 1
    job.assert_quiet()


@pytest.mark.parametrize("number", [SIGINT, SIGHUP], ids=lambda number: number.name)
def test_one_process_says_so_saves_and_exits(job, number):
    job.start(SAVING, "step 3")
    os.kill(*job.held(1), number)
    assert_saves_and_stops(job, number)


def test_the_last_rank_names_a_signal_that_only_another_got(job):
    job.start_tasks(SAVING, "step 3")
    os.kill(job.held(2)[0], SIGUSR2)
    assert_saves_and_stops(job, SIGUSR2)


def test_the_local_launcher_saves_whatever_its_process_group_is_sent(job):
    launcher = job.start(LOCAL, "step 3")
    job.held(2)
    os.kill(launcher, SIGTERM)  # `timeout` sends both.
    os.killpg(launcher, SIGTERM)
    job.says("asked to stop")
    for number in STOP_SIGNALS:
        os.killpg(launcher, number)
    assert_saves_and_stops(job, SIGTERM)


@pytest.mark.parametrize(("words", "ranks"), [(SAVING, 1), (LOCAL, 2)], ids=["alone", "launcher"])
def test_a_second_ctrl_c_exits_at_once(job, words, ranks):
    group = job.start(words, "step 3")
    job.held(ranks)
    os.kill(group, SIGINT)  # Through the launcher, so that the notice shows that it has heard.
    job.says("Ctrl-C again")
    os.killpg(group, SIGINT)
    assert (job.statuses(), job.saved) == ([130], [])
    job.assert_quiet()


def test_torchrun_passes_a_second_ctrl_c_on_as_sigterm(job):
    job.start(SAVING, "step 3", TORCHELASTIC_RUN_ID="none")
    (rank,) = job.held(1)
    os.kill(rank, SIGINT)
    job.says("Ctrl-C again")
    os.kill(rank, SIGTERM)
    assert job.statuses() == [130]


@pytest.mark.parametrize(("number", "status"), [(SIGTERM, 1), (SIGINT, 130)])
def test_without_save_a_signal_is_a_failure(job, number, status):
    job.start(FLAGS, "step 3")
    os.kill(*job.held(1), number)
    job.says("stopping after this step")
    job.release()
    assert job.statuses() == [status]
    assert f"3 by {number.name}; without --save, nothing is kept" in job.output


def test_a_run_saves_when_its_terminal_has_gone(job):
    controller, terminal = os.openpty()
    group = job.start(LOCAL, "step 3", output=os.ttyname(terminal), TERM="xterm")
    job.held(2)
    os.close(terminal)
    os.close(controller)
    os.killpg(group, SIGHUP)
    job.release()
    assert (job.statuses(), job.saved) == ([0], [3])


def test_nohup_keeps_a_run_going(job):
    job.start(SAVING, "step 3", ignored=[SIGHUP])
    os.kill(*job.held(1), SIGHUP)
    job.release()
    assert (job.statuses(), job.saved) == ([0], [6])


def test_a_signal_to_one_rank_in_the_start_up_ends_all_at_once(job):
    job.start_tasks(SAVING, "start-up")
    os.kill(job.held(2)[0], SIGUSR1)
    assert job.statuses() == [128 + SIGUSR1] * 2
    assert job.output == "megazero: stopped by SIGUSR1, with no result yet and nothing to save\n"


@pytest.mark.parametrize(
    ("point", "plan"),
    [("last step", ""), ("evaluation", "training is complete"), ("end", "the run has ended")],
)
def test_a_signal_after_the_last_step_costs_no_training(job, point, plan):
    job.start(EVALUATING, point)
    os.kill(*job.held(1), SIGTERM)
    job.says(f"asked to stop by SIGTERM: {plan}")
    job.release()
    assert (job.statuses(), job.saved) == ([0], [6])
    assert ("validation loss" in job.output) == (point == "end")


def test_a_signal_ends_a_mere_evaluation_at_once_unless_it_has_its_result(job):
    job.start(EVALUATING, "")
    assert job.statuses() == [0]
    flags = "--skip-train --load run"

    job.clear()
    job.start_tasks(flags, "evaluation")
    os.kill(job.held(2)[0], SIGTERM)
    assert job.statuses() == [128 + SIGTERM] * 2
    assert job.output.count("stopped by SIGTERM, with no result yet") == 1
    job.assert_quiet()

    job.clear()
    job.start(flags, "end")
    os.kill(*job.held(1), SIGTERM)
    job.says("closing its logs")
    job.release()
    assert job.statuses() == [0]
    assert "validation loss" in job.output


def test_ranks_end_when_torchrun_is_killed_even_behind_a_wrapper(job):
    (job.folder / "wrapper.sh").write_text('"$@"; exit')
    torchrun = f"torchrun --master-addr 127.0.0.1 --master-port {free_port()} --no-python"
    launcher = job.start(f"{torchrun} sh wrapper.sh {PRETRAIN} {SAVING}", "step 3")
    job.held(1)
    os.kill(launcher, SIGKILL)
    assert job.statuses() == [-SIGKILL]
    assert "the launcher has been killed" in job.output


def test_the_local_launcher_passes_a_signal_on_and_names_a_rank_that_freezes_at_the_end(job):
    launcher = job.start(f"{LOCAL} --distributed-timeout-minutes 0.08", "step 3", FROZEN_RANK="1")
    job.held(2)
    os.kill(launcher, SIGUSR1)
    job.says("asked to stop by SIGUSR1")
    job.release()
    assert (job.statuses(), job.saved) == ([1], [3])
    assert re.search(r"stalled: rank 1 has not exited \d+ s after .*: frozen", job.output)


def what_joining_changes():
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    megazero.Topology().world.barrier()
    handlers = [number for number in STOP_SIGNALS if signal.getsignal(number) != before[number]]
    return handlers, "megazero-launcher" in {thread.name for thread in threading.enumerate()}


def test_a_script_started_by_hand_keeps_its_own_signals_and_may_outlive_its_shell():
    assert run_ranks(2, what_joining_changes) == [([SIGTERM], False)] * 2
