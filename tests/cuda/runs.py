"""Run a function or a command on ranks beneath the stand-in. See this package's docstring."""

import atexit
import json
import multiprocessing
import os
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.connection import wait
from pathlib import Path

from tests.cuda.card import Counts
from tests.ranks import CONTEXT, job_environment

CONTEXT.set_forkserver_preload(["tests.cuda.preload"])


@dataclass(frozen=True)
class Run:
    statuses: list  # By rank. None for a rank that was still running when another failed.
    values: list
    stdout: str  # Of all ranks, one after another.
    stderr: str
    traces: dict  # By card.

    @property
    def cards(self):
        return sorted(self.traces)

    def trace(self, card, *calls):
        return [record for record in self.traces[card] if not calls or record["call"] in calls]

    def steps(self, card):
        """The first step has no entry: its counts cannot be told from start-up's."""
        ends = [Counts(*map(record.get, Counts._fields)) for record in self.trace(card, "step")]
        return [after - before for before, after in pairwise(ends)]


def run_function(function, *args, ranks=None, environment=None, check=True, timeout=280):
    with tempfile.TemporaryDirectory(prefix="stand-in-") as name:
        folder, processes, pipes = Path(name), [], []
        try:
            for rank, variables in enumerate(_environments(ranks, environment, folder)):
                ours, theirs = CONTEXT.Pipe()
                work = function, args, variables, folder / str(rank), theirs
                processes.append(CONTEXT.Process(target=_run_rank, args=work))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            statuses, values = _await(processes, pipes, check, time.monotonic() + timeout)
        finally:
            for process in reversed(processes):  # Rank 0 serves the store, so it goes last.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # With all that it has started.
                process.kill()
                process.join()
        run = Run(statuses, values, _text(folder, "out"), _text(folder, "err"), _traces(folder))
    outcome = f"{statuses}\n{run.stdout[-3000:]}\n{run.stderr[-9000:]}"
    assert not (check and any(statuses)), f"a rank failed: {outcome}"
    assert None not in statuses, f"not all ranks ended in {timeout} s: {outcome}"
    return run


def run_python(*words, fresh=False, **options):
    """`python WORDS`: a script, or `-m` and a module, and then its arguments."""
    return run_function(_new_python if fresh else _this_python, *map(str, words), **options)


def _new_python(*words):
    sys.exit(subprocess.call([sys.executable, *words]))


def _this_python(*words):
    try:
        if words[0] == "-m":
            sys.argv = list(words[1:])
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = list(words)
            runpy.run_path(words[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # A forked process would leave without.
    sys.exit()


def _environments(ranks, overrides, folder):
    shared = job_environment(ranks) if ranks else {}
    for rank in range(ranks or 1):
        own = {"RANK": rank, "LOCAL_RANK": rank} if ranks else {}
        given = overrides(rank) if callable(overrides) else overrides or {}
        yield {"STAND_IN_FOLDER": folder, **shared, **own, **given}


def _run_rank(function, args, variables, stem, pipe):
    os.setsid()
    threading.Thread(target=_end_with_the_test, daemon=True).start()
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = str(value)
    for stream, suffix in ((sys.stdout, ".out"), (sys.stderr, ".err")):
        with stem.with_suffix(suffix).open("a") as file:
            os.dup2(file.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)
    # Plain pickle: multiprocessing's would share tensors through a process that is about to end.
    pipe.send_bytes(pickle.dumps(function(*args)))
    pipe.recv_bytes()  # Stay until all are done: a peer may still be using this rank's store.


def _end_with_the_test():
    """Even if pytest is killed."""
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _await(processes, pipes, stop_at_failure, deadline):
    """Each rank either sends a value, which counts as status 0, or exits."""
    statuses, values = [None] * len(pipes), [None] * len(pipes)
    awaited = {pipe: rank for rank, pipe in enumerate(pipes)}
    awaited |= {process.sentinel: rank for rank, process in enumerate(processes)}
    while None in statuses and not (stop_at_failure and any(statuses)):
        if not (ready := wait(list(awaited), max(0, deadline - time.monotonic()))):
            break
        for source in ready:
            rank = awaited.pop(source)
            if source is pipes[rank]:
                with suppress(EOFError):
                    values[rank], statuses[rank] = pickle.loads(source.recv_bytes()), 0
            else:
                processes[rank].join()
                statuses[rank] = processes[rank].exitcode
    return statuses, values


def _text(folder, suffix):
    paths = sorted(folder.glob(f"*.{suffix}"), key=lambda path: int(path.stem))
    return "".join(path.read_text(errors="replace") for path in paths)


def _traces(folder):
    return {
        int(path.stem.removeprefix("card-")): list(map(json.loads, path.read_text().splitlines()))
        for path in folder.glob("card-*.jsonl")
    }
