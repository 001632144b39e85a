"""Real watchdogs on simulated ranks: one thread, an in-memory store and an injected clock.

A rank's program is a generator that yields whenever time must pass.
"""

import math
from dataclasses import replace

import torch.distributed as dist  # noqa: TID251

from megazero.distributed.comm_stats import Operation
from megazero.distributed.grid import RankGrid
from megazero.distributed.watchdog.flight_recorder import Account, FlightRecorder
from megazero.distributed.watchdog.observer import Observer
from megazero.distributed.watchdog.processes import System
from megazero.distributed.watchdog.stall_check import JobInfo, StallChecks, Stalled
from megazero.distributed.watchdog.stop_request import StopRequest

TICK = 0.25  # The heartbeat period of a small job.


class Rank:
    def __init__(self, job, rank, machine, program):
        self.job, self.rank = job, rank
        self.state = "running"  # As /proc would show it.
        self.resumes_at = 0.0  # Until then it neither computes nor sends heartbeats.
        self.stalled_at = None  # When its watchdog ended it.
        self.stop, self.recorder = StopRequest(), FlightRecorder(print)
        self.observer = Observer(self.recorder, lambda: job.now)
        self._slept, self._left = 0.0, False
        system = System(
            machine=machine,
            pid=rank,
            process_state=lambda pid: job.ranks[pid].state,
            now=lambda: job.now + self._slept,
            sleep=self._sleep_in_the_store_thread,
        )
        info = JobInfo(rank, job.grid.size, job.timeout)
        self._checks = StallChecks(job.store, info, self.recorder, self.observer, self.stop, system)
        self._program = program(self)

    def members(self, group):
        lines = [range(self.job.grid.size)] if group == "world" else self.job.grid.lines(group)
        return next(list(line) for line in lines if self.rank in line)

    def run(self, group, kind="all_reduce", elements=8, dtype="float32", peer=None, how="sum"):
        """One operation. Like gloo at its worst, it lets a mismatched one through."""
        members = self.members(group)
        if len(members) == 1:
            return
        collectives = self.recorder.channel(f"{group}/{members[0]}", group, members)
        operation = Operation(group, kind, elements, dtype, peer, how)
        entry = self.recorder.open(*Account(self.recorder, collectives, self.rank).place(operation))
        self.recorder.blocking_host.add(entry)
        while not all(self.job.ranks[r].has_started(entry) for r in entry.channel.members):
            yield
        self.recorder.blocking_host.remove(entry)
        self.recorder.returns += 1

    def has_started(self, entry):
        channel = self.recorder.channels.get(entry.channel.key)
        return bool(channel and channel.entries and channel.entries[-1].number >= entry.number)

    def compute(self, seconds=math.inf):
        end = self.job.now + seconds
        while self.job.now < end:
            yield

    def busy(self, label, work):
        self.observer.labels.append(label)
        yield  # `Watchdog.busy` sends a heartbeat first.
        yield from work
        self.observer.labels.remove(label)

    def halt(self, state, seconds=math.inf):
        """A process that halts while "running" holds the GIL."""
        self.state, self.resumes_at = state, self.job.now + seconds
        yield
        self.state = "running"

    def tick(self):
        if self.job.now < self.resumes_at:
            return
        self._left = next(self._program, "ended") == "ended"
        if self.job.now < self.resumes_at:
            return
        status = self.observer.look(last=self._left)
        try:
            self._checks.exchange(replace(status, left=self._left, terminated=self.stop.own))
        except Stalled:
            self.stalled_at = self.job.now
        if self.stalled_at or (self._left and self._checks.can_leave):
            self.state, self.resumes_at = "gone", math.inf

    def _sleep_in_the_store_thread(self, seconds):
        self._slept += seconds


class Job:
    def __init__(self, program, timeout, *, tensor=1, data=1, pipeline=1, per_machine=8):
        self.now, self.timeout, self.store = 0.0, timeout, dist.HashStore()
        self.grid = RankGrid.ordered("tp-dp-pp", tensor=tensor, data=data, pipeline=pipeline)
        self.ranks = [
            Rank(self, rank, f"node{rank // per_machine}", program)
            for rank in range(self.grid.size)
        ]

    def run(self, seconds):
        """Until that time, or until no rank can run any more."""
        while self.now < seconds and any(rank.resumes_at < math.inf for rank in self.ranks):
            self.now += TICK
            for rank in self.ranks:
                rank.tick()
        return self
