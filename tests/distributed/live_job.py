"""A training job in a process group of its own, for a test to send signals to."""

import os
import runpy
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from megazero.checkpoint import series
from megazero.distributed.signals import STOP_SIGNALS
from megazero.distributed.watchdog.processes import process_state
from tests.metrics.runs import TINY, write_counting
from tests.ranks import CONTEXT, free_port

ROOT = Path(__file__).parents[2]
PRETRAIN = f"{sys.executable} -m tests.distributed.held_run"
FLAGS = f"{TINY} --train-iters 6"
SAVING = f"{FLAGS} --save run --load run"
EVALUATING = f"{SAVING} --split 9,1,0 --eval-iters 2"
_PATIENCE_SECONDS = 120


def until(condition, explain=str):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)


def _become(folder, environment, output, ignored, words):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    for number in STOP_SIGNALS:  # Whatever the tests were started with.
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    if words[0].startswith("--"):
        from tests.distributed import held_run

        sys.modules["__main__"] = held_run  # The local launcher's ranks import it.
        held_run.pretrain(words)
    elif words[0] == "torchrun":
        sys.argv = words
        runpy.run_module("torch.distributed.run", run_name="__main__")
    else:
        os.execvp(words[0], words)


class LiveJob:
    """Its processes are killed at the end of a `with` block."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        write_counting(folder)
        (folder / "output").touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        ranks = [pid for pid in self._reached().values() if process_state(pid) != "gone"]
        for pid in (*ranks, *(-process.pid for process in self.processes)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def start(self, words, hold, *, held_rank=0, ignored=(), output="output", **variables):
        """`words` are a command, or pretrain's flags. That and torchrun start with torch loaded."""
        environment = {
            "HOLD": hold,
            "HELD_RANK": str(held_rank),
            "PYTHONPATH": str(ROOT),
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        } | variables
        arguments = self.folder, environment, output, ignored, words.split()
        self.processes.append(CONTEXT.Process(target=_become, args=arguments))
        self.processes[-1].start()
        return self.processes[-1].pid

    def start_tasks(self, flags, hold, **variables):
        """Two ranks, as srun starts them."""
        step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NODEID": "0"}
        step |= {"SLURM_STEP_TASKS_PER_NODE": "2", "MASTER_PORT": str(free_port())}
        for rank in "01":
            self.start(flags, hold, SLURM_PROCID=rank, SLURM_LOCALID=rank, **step, **variables)

    def clear(self):
        """Between two starts in one folder."""
        self.processes.clear()
        (self.folder / "output").write_text("")
        for file in (self.folder / "go", *self.folder.glob("reached.*")):
            file.unlink(missing_ok=True)

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def saved(self):
        return series.iterations_in(self.folder / "run")

    def _reached(self):
        return {int(f.suffix[1:]): int(f.read_text()) for f in self.folder.glob("reached.*")}

    def held(self, count):
        """Wait for the ranks to get to the point, and give their process ids."""
        self._until(lambda: len(self._reached()) == count)
        return [pid for _, pid in sorted(self._reached().items())]

    def says(self, text):
        self._until(lambda: text in self.output)

    def _until(self, condition):
        until(lambda: condition() or self._has_ended(), lambda: self.output)
        assert condition(), self.output

    def _has_ended(self):
        return not any(process.is_alive() for process in self.processes)

    def release(self):
        (self.folder / "go").touch()

    def statuses(self):
        """Once all has ended, the ranks too."""
        until(self._has_ended, lambda: self.output)
        until(lambda: all(process_state(pid) == "gone" for pid in self._reached().values()))
        return [process.exitcode for process in self.processes]

    def assert_quiet(self):
        for noise in ("Traceback", "stalled", "Warning", "[W", "[E", "leaked", "exited with"):
            assert noise not in self.output, self.output
