"""Every way of stopping a real run ends well. A rank is held, so no test races the run."""

import os
import signal
import sys
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2

import pytest

import megazero
from megazero.distributed.signals import STOP_SIGNALS
from megazero.distributed.watchdog.processes import process_state
from tests.distributed.live_job import FLAGS, PRETRAIN, SAVING, LiveJob, until
from tests.ranks import free_port, run_ranks

LOCAL = f"{PRETRAIN} {SAVING} --nproc 2"


@pytest.fixture
def job(tmp_path):
    with LiveJob(tmp_path) as job:
        yield job


def torchrun():
    place = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    return f"{sys.executable} -m torch.distributed.run {place}"


def assert_saves_and_stops(job, number):
    job.says(f"asked to stop by {number.name}: saving")  # While the step cannot end.
    job.release()
    assert set(job.statuses()) == {0}, job.output
    assert job.saved == [3]
    assert job.output.count("asked to stop") == 1
    assert job.output.count(f"stopped at iteration 3 by {number.name}") == 1
    job.assert_quiet()


@pytest.mark.parametrize("number", STOP_SIGNALS, ids=lambda number: number.name)
def test_one_process_says_so_saves_and_exits(job, number):
    job.start(SAVING, "step 3")
    os.kill(*job.held(1), number)
    assert_saves_and_stops(job, number)


def test_the_last_rank_names_a_signal_that_only_another_got(job):
    job.start_tasks(SAVING, "step 3")
    os.kill(job.held(2)[0], SIGUSR2)
    assert_saves_and_stops(job, SIGUSR2)


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, SIGTERM), (os.killpg, SIGINT), (os.kill, SIGUSR1)],
    ids=["SIGTERM to the group", "Ctrl-C", "SIGUSR1 to the launcher"],
)
def test_the_local_launcher_saves_and_exits(job, send, number):
    launcher = job.start(LOCAL, "step 3")
    job.held(2)
    os.kill(launcher, number)  # `timeout` sends both.
    send(launcher, number)
    assert_saves_and_stops(job, number)


@pytest.mark.parametrize(("words", "ranks"), [(SAVING, 1), (LOCAL, 2)], ids=["alone", "launcher"])
def test_a_second_ctrl_c_exits_at_once(job, words, ranks):
    group = job.start(words, "step 3")
    job.held(ranks)
    os.killpg(group, SIGINT)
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
    assert (
        job.output == "megazero: stopped by SIGUSR1 before the first step, with nothing to save\n"
    )


@pytest.mark.parametrize("point", ["last step", "end"])
def test_a_signal_after_the_last_step_costs_nothing(job, point):
    job.start(SAVING, point)
    os.kill(*job.held(1), SIGTERM)
    job.says("asked to stop by SIGTERM")
    job.release()
    assert (job.statuses(), job.saved) == ([0], [6])


def test_ranks_end_when_torchrun_is_killed_even_behind_a_wrapper(job):
    (job.folder / "wrapper.sh").write_text('"$@"; exit')
    launcher = job.start(f"{torchrun()} --no-python sh wrapper.sh {PRETRAIN} {SAVING}", "step 3")
    job.held(2)
    os.kill(launcher, SIGKILL)
    assert job.statuses() == [-SIGKILL]
    assert "the launcher has been killed" in job.output


def test_a_rank_that_was_started_by_hand_outlives_its_shell(job):
    (job.folder / "start.sh").write_text('RANK=0 WORLD_SIZE=1 "$@" & wait')
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shell = job.start(f"sh start.sh {PRETRAIN} {SAVING}", "step 3", **place)
    (rank,) = job.held(1)
    os.kill(shell, SIGKILL)
    until(lambda: process_state(shell) == "gone")
    os.kill(rank, SIGTERM)
    job.says("asked to stop")
    job.release()
    job.statuses()
    assert job.saved == [3]


def test_the_local_launcher_names_a_rank_that_freezes_after_the_last_barrier(job):
    job.start(f"{LOCAL} --distributed-timeout-minutes 0.1", "end", held_rank=1)
    os.kill(job.held(2)[1], signal.SIGSTOP)
    assert (job.statuses(), job.saved) == ([1], [6])
    assert "stalled: rank 1 has not exited 6 s after the job's last operation: frozen" in job.output


def handlers_that_joining_changes():
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    megazero.Topology().world.barrier()
    return [number for number in STOP_SIGNALS if signal.getsignal(number) != before[number]]


def test_a_script_keeps_its_own_signals():
    assert run_ranks(2, handlers_that_joining_changes) == [[SIGTERM]] * 2
