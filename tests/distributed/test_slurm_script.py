"""examples/slurm.sh with real torchrun and ranks, above stand-ins for srun and scontrol."""

import os
import re
import signal
import sys

import pytest

from tests.distributed.live_job import EVALUATING, FLAGS, ROOT, SAVING, LiveJob
from tests.ranks import free_port

SCRIPT = ROOT / "examples" / "slurm.sh"
STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> requests; fi',
    "srun": 'while [[ $1 = --* ]]; do shift; done; exec "$@"',
    # The real one, on a module whose ranks the test can hold.
    "torchrun": f"""words="$*"; exec {sys.executable} -m torch.distributed.run \\
        --local-addr 127.0.0.1 ${{words/megazero pretrain/tests.distributed.held_run}}""",
}


@pytest.fixture
def job(tmp_path):
    with LiveJob(tmp_path) as job:
        yield job


def submit(job, flags, hold, **stand_ins):
    for name, text in (STAND_INS | stand_ins).items():
        (job.folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (job.folder / name).chmod(0o755)
    return job.start(
        f"bash {SCRIPT} {flags}",
        hold,
        PATH=f"{job.folder}:{os.environ['PATH']}",
        SLURM_JOB_ID="7",
        SLURM_JOB_NODELIST="node",
        SLURM_JOB_NUM_NODES="1",
        SLURM_CPUS_ON_NODE="2",
        NPROC_PER_NODE="1",
        MASTER_PORT=str(free_port()),
    )


def warn(job, shell):
    """As the script has asked Slurm to."""
    (name,) = re.findall(r"^#SBATCH --signal=B:(\w+)@\d+$", SCRIPT.read_text(), re.MULTILINE)
    os.kill(shell, signal.Signals[f"SIG{name}"])
    job.says("asking the run to save")


def requests(job):
    file = job.folder / "requests"
    return file.read_text().splitlines() if file.exists() else []


def test_a_warned_job_saves_and_requeues_itself(job):
    shell = submit(job, SAVING, "step 3")
    job.held(1)
    warn(job, shell)
    job.release()
    assert (job.statuses(), job.saved, requests(job)) == ([0], [3], ["requeue 7"])
    job.assert_quiet()


def test_a_warned_job_that_has_nothing_left_to_do_is_not_requeued(job):
    run = 'echo started; until [ -e "$MEGAZERO_CONTROL_DIR/stop" ]; do sleep 0.02; done'
    shell = submit(job, SAVING, "", torchrun=run)
    job.says("started")
    warn(job, shell)
    assert (job.statuses(), requests(job)) == ([0], [])
    assert "not requeued" in job.output


def test_a_cancelled_job_waits_for_its_run_and_is_not_requeued(job):
    run = """echo started; until [ -e go ]; do sleep 0.02; done
        touch "$MEGAZERO_CONTROL_DIR/unfinished"; echo saved"""
    shell = submit(job, SAVING, "", torchrun=run)
    job.says("started")
    os.kill(shell, signal.SIGTERM)
    job.release()
    assert (job.statuses(), requests(job)) == ([0], [])
    assert "saved" in job.output


def test_a_failed_run_gives_its_status_and_is_not_requeued(job):
    submit(job, SAVING, "", torchrun='touch "$MEGAZERO_CONTROL_DIR/unfinished"; exit 2')
    assert (job.statuses(), requests(job)) == ([2], [])


def asks_for_a_restart(job, flags, hold, start=LiveJob.start):
    """One start, which is warned at the point `hold`."""
    job.clear()
    stop, unfinished = job.folder / "stop", job.folder / "unfinished"
    stop.unlink(missing_ok=True)
    start(job, flags, hold, MEGAZERO_CONTROL_DIR=str(job.folder))
    job.held(len(job.processes))
    stop.touch()
    job.release()
    assert set(job.statuses()) == {0}, job.output
    return unfinished.exists()


def test_each_restart_gets_on_and_the_final_evaluation_has_one_of_its_own(job):
    assert asks_for_a_restart(job, EVALUATING, "step 3", LiveJob.start_tasks)
    assert "stopped at iteration 3 by the file" in job.output
    assert asks_for_a_restart(job, EVALUATING, "start-up")
    assert max(job.saved) == 4
    assert asks_for_a_restart(job, EVALUATING, "evaluation")
    assert max(job.saved) == 6
    assert not asks_for_a_restart(job, EVALUATING, "evaluation")  # It would never fit.


def test_only_a_command_that_would_go_on_asks_for_a_restart(job):
    assert not asks_for_a_restart(job, f"{FLAGS} --save base", "start-up")
    for start, first in (("--load base", 1), ("--pretrained-checkpoint base", 0)):
        for count in (1, 2):
            assert asks_for_a_restart(job, f"{FLAGS} {start} --save {first}", "start-up")
            assert f"stopped at iteration {first + count} " in job.output
