"""Heartbeats and stall checks, through the rendezvous store.

With every heartbeat a rank writes its `Status` and reads its few neighbours'. A rank that sees
something wrong opens a round and becomes its coordinator. All ranks then add detail to their
heartbeats, and only the coordinator reads them all. It closes the round as clean, or posts the
verdict that ends the job. So the traffic is O(N) in the number of ranks, not O(N^2).
"""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from megazero.distributed.watchdog.diagnosis import STARVATION_SECONDS, Evidence
from megazero.distributed.watchdog.flight_recorder import FlightRecorder
from megazero.distributed.watchdog.observer import Observer
from megazero.distributed.watchdog.processes import System
from megazero.distributed.watchdog.report import details, log
from megazero.distributed.watchdog.status import ProcessState, Status
from megazero.distributed.watchdog.stop_request import StopRequest

PATIENCE_SECONDS = 4.0  # How long a round waits for a starved rank to answer.
LONG_WAIT_SECONDS = 60.0  # A wait this long is reported, however long the timeout.
_ACK_SECONDS = 2.0  # How long the store is kept up for others to read its last value.
_NO_STOP = b"-"


@dataclass
class JobInfo:
    """What the watchdog knows of the job. A later `Topology` may change it."""

    rank: int
    size: int
    timeout: float
    describe: Callable[[int], str] = "rank {}".format

    @property
    def silence_limit(self) -> float:
        """How long a rank or the store may miss heartbeats, with a round's wait included."""
        return max(self.timeout, STARVATION_SECONDS) + 1


@dataclass(frozen=True)
class _Round:
    """The state of the latest stall check. All ranks share it, by compare-and-set."""

    number: int = 0
    coordinator: int | None = None  # None once the round is closed.
    disputed: str | None = None  # The channel whose digests differ.
    backoff: float = 0.0  # Seconds before a long wait may open another round.
    verdict: str | None = None
    receivers: int = 0  # How many ranks can acknowledge the verdict.
    closing: bool = False
    transient: str | None = None  # A stall that the last round saw, and the next must confirm.


class Stalled(Exception):
    """The job is over, and this machine's diagnosis has been printed."""


class StoreClosed(Exception):
    """Rank 0 has exited normally, and the store that it hosts closes."""


class StallChecks:
    """Any call may block for good, if the store's host is cut off."""

    def __init__(
        self,
        store: Any,
        job: JobInfo,
        recorder: FlightRecorder,
        observer: Observer,
        stop: StopRequest,
        system: System,
    ) -> None:
        self.clean_rounds = 0  # Rounds that this rank answered, and that found no stall.
        self._store = store  # A dist.Store, whose stubs know neither bytes nor `append`.
        self._job, self._recorder, self._observer = job, recorder, observer
        self._stop, self._system = stop, system
        self._machine = system.machine
        self._pids: dict[int, int] = {}  # Of the other ranks on this machine.
        self._joined: set[int] = set()
        self._ended: set[int] = set()  # Ranks that announced their exit.
        self._known_dead: set[int] = set()
        self._round = _Round()
        self._round_at = 0.0  # When it was first seen, on this rank's clock.
        # The watched rank, the clock in its last heartbeat, and our clock when we first read it.
        self._heartbeat: tuple[int, float | None, float] | None = None
        self._silence: tuple[int, float] | None = None
        self._differs: tuple[str, int] | None = None
        self._pending: set[object] = set()  # Suspicions that the open round covers.
        self._cleared: set[object] = set()  # Those that the last clean round covered.
        self._store.compare_set("round", "", _encode(self._round))
        self._store.compare_set("stop", "", _NO_STOP)
        self._store.append(f"machine/{self._machine}", f"{job.rank}:{system.pid} ")

    @property
    def can_leave(self) -> bool:
        """False while this rank coordinates a round, or has a mismatch to report."""
        return self._differs is None and self._round.coordinator != self._job.rank

    @property
    def is_idle(self) -> bool:
        return self._round.coordinator is None

    def processes(self) -> list[tuple[int, ProcessState]]:
        """The other ranks on this machine. Does not ask the store."""
        states = (
            (rank, self._system.process_state(pid)) for rank, pid in self._pids.copy().items()
        )
        return [(rank, state) for rank, state in states if state]

    def dead(self) -> set[int]:
        """Asks the operating system about each rank, so not with every heartbeat."""
        return {rank for rank, state in self.processes() if state == "gone"} - self._ended

    def exchange(self, status: Status) -> None:
        """One heartbeat."""
        round_, stop, local_ranks = self._store.multi_get(
            ["round", "stop", f"machine/{self._machine}"]
        )
        pairs = (map(int, entry.split(b":")) for entry in local_ranks.split())
        self._pids = {rank: pid for rank, pid in pairs if rank != self._job.rank}
        if stop != _NO_STOP:
            self._stop.learn(os.fsdecode(stop))
        elif status.terminated and not self.dead():  # After a death, there is a diagnosis instead.
            self._store.set("stop", os.fsencode(status.terminated))
        self._follow(round_, status.clock)
        self._publish(status)
        self._read_neighbours(status.clock)
        suspicions, opened = self._suspicions(status), status.clock - self._round_at
        if self._round.coordinator == self._job.rank:
            self._coordinate(status.clock)
        elif self._round.coordinator is None:
            if suspicions - self._cleared or (
                self._is_overdue(status) and opened >= self._round.backoff
            ):
                self._open(status)
        elif opened > 2 * PATIENCE_SECONDS:  # The coordinator has failed too: take over.
            self._open(status)
        if self._round.coordinator is not None:
            self._pending = suspicions

    def close_store(self) -> None:
        """Tell the others to stop polling, or each would log a broken connection."""
        self._ended |= {r for r, status in self._read(range(self._job.size)).items() if status.left}
        receivers = self._job.size - len(self._ended | self.dead() | {self._job.rank})
        self._store.set("round", _encode(_Round(closing=True)))
        deadline = self._system.now() + _ACK_SECONDS
        while self._store.add("acks", 0) < receivers and self._system.now() < deadline:
            self._system.sleep(0.02)

    def _follow(self, encoded: bytes, clock: float) -> None:
        round_, previous = _Round(**json.loads(encoded)), self._round
        if round_.closing:
            self._store.add("acks", 1)
            raise StoreClosed
        if round_.verdict is not None:
            self._announce(round_)
        if round_ == previous:
            return
        self._round, self._round_at = round_, clock
        if previous.coordinator is not None and round_.coordinator is None:
            self._cleared = self._pending
            self.clean_rounds += 1

    def _announce(self, round_: _Round) -> None:
        """Print the verdict once per machine, and wait until the other ranks have read it.

        A launcher ends all its ranks when one exits, and the store with them.
        """
        with suppress(RuntimeError):
            if self._store.add(f"printed/{self._machine}", 1) == 1 and round_.verdict:
                log(round_.verdict)
            acks, deadline = self._store.add("acks", 1), self._system.now() + _ACK_SECONDS
            while acks < round_.receivers and self._system.now() < deadline:
                self._system.sleep(0.05 + self._job.size / 4096)
                acks = self._store.add("acks", 0)
        raise Stalled

    def _publish(self, status: Status) -> None:
        status = replace(status, silence=self._silence, differs=self._differs)
        if self._round.coordinator is not None:
            status = replace(status, check=self._round.number, processes=self.processes())
        if self._round.coordinator is not None or status.left:
            status = self._observer.in_detail(status, self._round.disputed)
        self._store.set(f"status/{self._job.rank}", status.encode())

    def _read(self, ranks: Iterable[int]) -> dict[int, Status]:
        wanted = set(ranks)
        # Reading a key that is missing would wait for it.
        self._joined |= {r for r in wanted - self._joined if self._store.check([f"status/{r}"])}
        present = sorted(wanted & self._joined)
        values = self._store.multi_get([f"status/{rank}" for rank in present]) if present else []
        return {rank: Status.decode(value) for rank, value in zip(present, values, strict=True)}

    def _read_neighbours(self, clock: float) -> None:
        """Time the next rank's heartbeat, and compare digests with each channel's neighbours."""
        own, size = self._job.rank, self._job.size
        channels = [c for c in self._recorder.channels.copy().values() if c.entries]
        neighbours = {
            channel: {members[place - 1], members[(place + 1) % len(members)]}
            for channel in channels
            for members in [channel.members]
            for place in [members.index(own)]
        }
        if self._silence and self._silence[1] >= 1:
            self._known_dead = self.dead()
        gone = self._ended | self._known_dead
        following = ((own + distance) % size for distance in range(1, size))
        watched = next((rank for rank in following if rank not in gone), own)
        statuses = self._read({watched}.union(*neighbours.values()))
        self._ended |= {rank for rank, status in statuses.items() if status.left}

        theirs = statuses[watched].clock if watched in statuses else None
        if self._heartbeat is None or self._heartbeat[:2] != (watched, theirs):
            self._heartbeat = (watched, theirs, clock)
        self._silence = (watched, clock - self._heartbeat[2])

        for channel, peers in neighbours.items():
            entries = list(channel.entries)
            for peer in peers & statuses.keys():
                number, digest = statuses[peer].digests.get(channel.key, (0, 0))
                index = number - entries[0].number
                if 0 <= index < len(entries) and entries[index].digest != digest:
                    self._differs = self._differs or (channel.key, peer)

    def _suspicions(self, status: Status) -> set[object]:
        """Each opens one round, without waiting for the timeout."""
        found: set[object] = set()
        if self._differs:
            found.add(("mismatch", self._round.number))
        if status.error:
            found.add(("error", *((wait.channel, wait.number) for wait in status.waits)))
        if self._silence and self._silence[1] >= self._job.silence_limit - PATIENCE_SECONDS:
            found.add(("silence", self._heartbeat))
        if status.terminated and (dead := self.dead()):
            found.add(("terminated", *dead))
        lasting = {(wait.channel, wait.number) for wait in status.waits if wait.seconds >= 1}
        if lasting and (self._ended or self.dead()):
            found |= lasting
        return found

    def _is_overdue(self, status: Status) -> bool:
        longest = max([status.computing, *(wait.seconds for wait in status.waits)])
        silence = self._silence[1] if self._silence else 0.0
        timeout = self._job.timeout
        return longest >= min(timeout, LONG_WAIT_SECONDS) or max(status.still, silence) >= timeout

    def _open(self, status: Status) -> None:
        disputed = self._differs[0] if self._differs else None
        number, transient = self._round.number + 1, self._round.transient
        self._propose(_Round(number, self._job.rank, disputed, transient=transient), status.clock)
        self._publish(status)

    def _propose(self, round_: _Round, clock: float) -> None:
        """Replace the round, unless another rank has just done so."""
        self._follow(self._store.compare_set("round", _encode(self._round), _encode(round_)), clock)

    def _coordinate(self, clock: float) -> None:
        job, number = self._job, self._round.number
        evidence = Evidence(self._read(range(job.size)), job.size, number, job.timeout)
        overtime = clock - self._round_at - PATIENCE_SECONDS
        if evidence.silent and overtime < 0:
            return
        findings = evidence.findings()
        if stall := next((finding for finding in findings if finding.due <= 0), None):
            if stall.fleeting and stall.text != self._round.transient:  # Confirm it first.
                self._propose(_Round(number, backoff=1.0, transient=stall.text), clock)
                return
            lines = [f"stalled: {job.describe(stall.rank)} {stall.text}"]
            lines += details(stall.rank, evidence.answers, evidence.silent, evidence.awaited)
            errors = [(r, s.error) for r, s in evidence.answers.items() if s.error]
            lines += [f"  the backend told rank {rank}: {error}" for rank, error in errors[:1]]
            excused = evidence.statuses.get(stall.rank, Status()).excused
            receivers = len(evidence.answers.keys() - evidence.left)
            verdict = "" if excused else "\n".join(lines)
            self._propose(_Round(number, verdict=verdict, receivers=receivers), clock)
            return
        # Keep this round open: a new one would wait for the silent ranks all over again.
        if evidence.silent and any(overtime + f.due < PATIENCE_SECONDS - 1 for f in findings):
            return
        long = min(job.timeout, LONG_WAIT_SECONDS)
        if slow := next((finding for finding in findings if finding.waited >= long), None):
            log(f"waiting: {job.describe(slow.rank)} {slow.text}")
        waits = (wait for status in evidence.answers.values() for wait in status.waits)
        dues = [finding.due for finding in findings]
        dues += [job.timeout - wait.seconds for wait in waits if wait.seconds < job.timeout]
        self._propose(_Round(number, backoff=min([long, *dues])), clock)


def _encode(round_: _Round) -> str:
    return json.dumps(asdict(round_))
