"""examples/slurm.sh with real torchrun and ranks, above stand-ins for srun and scontrol."""

import os
import re
import signal
import sys

import pytest

from megazero.config.run import CheckpointConfig
from megazero.training.stopping import _resumes_itself
from tests.distributed.live_job import ROOT, SAVING, LiveJob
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


def submit(job, flags, hold, ranks=1, **stand_ins):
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
        NPROC_PER_NODE=str(ranks),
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


def test_a_warned_job_saves_and_requeues_itself_until_the_run_is_complete(job):
    shell = submit(job, SAVING, "step 3", ranks=2)
    job.held(2)
    warn(job, shell)
    job.release()
    assert (job.statuses(), job.saved, requests(job)) == ([0], [3], ["requeue 7"])
    job.assert_quiet()

    for file in (job.folder / "go", *job.folder.glob("reached.*")):
        file.unlink()
    (job.folder / "output").write_text("")
    shell = submit(job, SAVING, "last step")
    job.held(1)
    warn(job, shell)  # Too late to leave anything undone.
    job.release()
    assert (job.statuses(), max(job.saved), requests(job)) == ([0, 0], 6, ["requeue 7"])
    assert "resumed at iteration 3" in job.output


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


@pytest.mark.parametrize(
    ("flags", "resumes"),
    [
        ({"save": "run", "load": "./run/"}, True),
        ({"save": "run", "load": "run/iter_0000040"}, True),
        ({"save": "run", "load": "base", "finetune": True}, True),
        ({"save": "run", "load": "other"}, False),
        ({"save": "run"}, False),
        ({"load": "run"}, False),
    ],
)
def test_only_a_command_that_would_carry_on_is_requeued(flags, resumes):
    assert _resumes_itself(CheckpointConfig(**flags)) == resumes
