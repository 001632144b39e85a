"""One process builds an index while the others wait, whatever becomes of it."""

import errno
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest

from megazero.data import build_lock
from megazero.data.cache import IndexCache

# It waits for a byte with the GIL held, as NumPy's shuffle holds it.
_BUILDER = """
import ctypes, pathlib, sys, numpy
from megazero.data import build_lock, cache
build_lock._BEAT_SECONDS = 0.01

def build():
    print(flush=True)
    ctypes.PyDLL(None).getchar()
    return [numpy.arange(5)]

cache.IndexCache(pathlib.Path(sys.argv[1]), []).get(("key",), build)
"""


@pytest.fixture
def builder(tmp_path):
    """A process that holds the lock, and finishes when its input is closed."""
    with subprocess.Popen(
        [sys.executable, "-c", _BUILDER, tmp_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        start_new_session=True,
    ) as process:
        assert process.stdout.readline() == b"\n"
        yield process
        process.kill()


class Waiters:
    """Four ranks, on a clock that moves only when the test says so."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.now, self.builds, self.said = folder, 0.0, [], SimpleQueue()
        self.pool = ThreadPoolExecutor(4)
        monkeypatch.setattr(build_lock, "monotonic", lambda: self.now)
        monkeypatch.setattr(build_lock, "announce", self.said.put)
        monkeypatch.setattr(build_lock, "_FIRST_REPORT_SECONDS", 0)
        monkeypatch.setattr(build_lock, "_POLL_SECONDS", 0.01)
        monkeypatch.delenv("LOCAL_RANK", raising=False)

    def start(self):
        def build():
            self.builds.append(1)
            return [np.arange(5)]

        cache = IndexCache(self.folder, [])
        self._results = [self.pool.submit(cache.get, ("key",), build) for _ in range(4)]

    def reports(self):
        return [self.said.get(timeout=60) for _ in range(4)]

    def finish(self):
        """How many of them built the entry."""
        for result in self._results:
            assert result.result(60)[0][:].tolist() == [0, 1, 2, 3, 4]
        return len(self.builds)


@pytest.fixture
def waiters(tmp_path, monkeypatch):
    return Waiters(tmp_path, monkeypatch)


class Clock(threading.local):
    now = 0.0


def lock_of(folder):
    (lock,) = folder.glob("*.lock")
    return lock


def test_ranks_that_start_together_build_once_and_leave_no_lock(waiters, tmp_path):
    waiters.start()
    assert waiters.finish() == 1
    assert [path.suffix for path in tmp_path.iterdir()] == [".index"]


def test_ranks_wait_for_hours_for_a_builder_that_runs(builder, waiters, tmp_path, monkeypatch):
    read, clock = build_lock._read, Clock()
    monkeypatch.setattr(build_lock, "monotonic", lambda: clock.now)

    def read_an_hour_later(lock):
        """An hour passes from each look to the next, and the builder has time for one beat."""
        beat = read(lock)
        while beat and read(lock) == beat:
            time.sleep(0.001)
        clock.now += 3600
        return read(lock)

    monkeypatch.setattr(build_lock, "_read", read_an_hour_later)
    waiters.start()
    for report in waiters.reports() + waiters.reports() + waiters.reports():
        assert f"waiting for process {builder.pid} on {socket.gethostname()} to build" in report
    builder.stdin.close()
    assert waiters.finish() == 0


def test_one_rank_takes_over_at_once_from_a_builder_that_dies(
    builder, waiters, tmp_path, monkeypatch
):
    monkeypatch.setattr(build_lock, "_machine", lambda: "another 0")  # They cannot see it die.
    waiters.start()
    waiters.reports()
    os.killpg(builder.pid, signal.SIGKILL)
    assert waiters.finish() == 1
    assert not list(tmp_path.glob("*.lock"))


def test_a_lock_that_a_killed_job_left_on_this_machine_stops_nobody(builder, waiters, tmp_path):
    lock = lock_of(tmp_path)
    holder = lock.read_text()
    builder.stdin.close()
    builder.wait()
    lock.write_text(holder)
    (entry,) = tmp_path.glob("*.index")
    entry.rename(f"{entry}.abcdefgh.partial")
    waiters.start()
    assert waiters.finish() == 1
    assert [path.suffix for path in tmp_path.iterdir()] == [".index"]


def test_one_rank_takes_over_from_a_frozen_builder_and_names_it(builder, waiters, monkeypatch):
    builder.send_signal(signal.SIGSTOP)
    os.waitpid(builder.pid, os.WUNTRACED)
    monkeypatch.setattr(build_lock, "_REPORT_SECONDS", 0)
    waiters.start()
    while "has died or frozen" not in (said := waiters.said.get(timeout=60)):
        waiters.now += 1
    assert f"process {builder.pid} on" in said
    assert waiters.finish() == 1
    builder.send_signal(signal.SIGCONT)  # It wakes, and does no harm.
    builder.stdin.close()
    assert builder.wait(60) == 0
    assert waiters.finish() == 1


def test_ranks_do_not_queue_to_build_what_a_full_disk_cannot_keep(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("megazero.data.cache.write_entry", full)
    holders = iter(range(10**6))
    # Each look finds that the lock has passed to one more rank, and that there is still no entry.
    monkeypatch.setattr(build_lock, "_read", lambda _: (f"{next(holders)} elsewhere 0", 0))
    notices = []
    (array,) = IndexCache(tmp_path, notices).get(("key",), lambda: [np.arange(5)])
    assert array.tolist() == [0, 1, 2, 3, 4]
    assert next(holders) == 4
    assert "No space left on device" in notices[0]
