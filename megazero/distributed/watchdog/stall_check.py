"""The watchdogs' conversation, held through the rendezvous store.

With every heartbeat a rank writes its `Status` and reads its few neighbours'. One that sees
something wrong opens a round of checking and becomes its coordinator: all ranks add detail to their
heartbeats, the coordinator alone reads them all, and either closes the round or posts the verdict
that ends the job. So the traffic grows with the number of ranks, not with its square.
"""

import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from megazero.distributed.watchdog.diagnosis import STARVATION_SECONDS, Evidence
from megazero.distributed.watchdog.flight_recorder import FlightRecorder
from megazero.distributed.watchdog.observer import Observer
from megazero.distributed.watchdog.processes import machine, process_state
from megazero.distributed.watchdog.report import details, log
from megazero.distributed.watchdog.status import ProcessState, Status
from megazero.distributed.watchdog.stop_request import StopRequest

PATIENCE_SECONDS = 4.0  # For a starved rank to answer.
LONG_WAIT_SECONDS = 60.0  # Said aloud, however long the timeout.
_FAREWELL_SECONDS = 2.0
_NO_STOP = b"-"


@dataclass
class Terms:
    """What the watchdog knows of the job. Later topologies change it."""

    rank: int
    size: int
    timeout: float
    describe: Callable[[int], str] = "rank {}".format

    @property
    def silence_limit(self) -> float:
        """How long a rank, or the store, may give no sign of life. It includes a check's wait."""
        return max(self.timeout, STARVATION_SECONDS) + 1


@dataclass(frozen=True)
class _Round:
    """The one value that all ranks share."""

    number: int = 0
    coordinator: int | None = None  # None once the stall check is closed.
    disputed: str | None = None
    backoff: float = 0.0  # Seconds before a long wait is worth another stall check.
    verdict: str | None = None
    audience: int = 0  # The ranks that can hear the verdict, or that the store is closing.
    closing: bool = False
    sighted: str | None = None  # A fleeting stall that the last stall check saw.


class Stalled(Exception):
    """The job is over, and this machine's diagnosis has been printed."""


class StoreClosed(Exception):
    """Rank 0 has ended in good order, and the store ends with it."""


class StallChecks:
    """Any call may block for good, if the store's host is cut off."""

    def __init__(
        self,
        store: Any,
        terms: Terms,
        recorder: FlightRecorder,
        observer: Observer,
        stop: StopRequest,
    ) -> None:
        self.clean_rounds = 0  # Stall checks that this rank answered, and that found no stall.
        self._store = store  # A dist.Store, whose stubs know neither bytes nor `append`.
        self._terms, self._recorder, self._observer = terms, recorder, observer
        self._stop = stop
        self._machine = machine()
        self._pids: dict[int, int] = {}  # Of the other ranks on this machine.
        self._joined: set[int] = set()
        self._ended: set[int] = set()  # Said that they were leaving.
        self._known_dead: set[int] = set()
        self._round = _Round()
        self._round_at = 0.0  # When it was first seen, on this rank's clock.
        self._heartbeat: tuple[int, float | None, float] | None = None  # Whose, its clock, ours.
        self._silence: tuple[int, float] | None = None
        self._differs: tuple[str, int] | None = None
        self._pending: set[object] = set()  # Suspicions that the open stall check covers.
        self._settled: set[object] = set()
        self._store.compare_set("round", "", _encode(self._round))
        self._store.compare_set("stop", "", _NO_STOP)
        self._store.append(f"machine/{self._machine}", f"{terms.rank}:{os.getpid()} ")

    @property
    def is_quiet(self) -> bool:
        """Whether this rank can leave without taking evidence with it."""
        return self._differs is None and self._round.coordinator != self._terms.rank

    @property
    def is_idle(self) -> bool:
        return self._round.coordinator is None

    def processes(self) -> list[tuple[int, ProcessState]]:
        """The other ranks on this machine. Does not ask the store."""
        states = ((rank, process_state(pid)) for rank, pid in self._pids.copy().items())
        return [(rank, state) for rank, state in states if state]

    def dead(self) -> set[int]:
        """Asks the operating system about each rank, so not with every heartbeat."""
        return {rank for rank, state in self.processes() if state == "gone"} - self._ended

    def exchange(self, status: Status) -> None:
        """One heartbeat."""
        round_, stop, roster = self._store.multi_get(["round", "stop", f"machine/{self._machine}"])
        pairs = (map(int, entry.split(b":")) for entry in roster.split())
        self._pids = {rank: pid for rank, pid in pairs if rank != self._terms.rank}
        if stop != _NO_STOP:
            self._stop.hear(os.fsdecode(stop))
        elif status.terminated and not self.dead():  # After a death, there is a diagnosis instead.
            self._store.set("stop", os.fsencode(status.terminated))
        self._follow(round_, status.clock)
        self._publish(status)
        self._listen(status.clock)
        suspicions, opened = self._suspicions(status), status.clock - self._round_at
        if self._round.coordinator == self._terms.rank:
            self._coordinate(status.clock)
        elif self._round.coordinator is None:
            if suspicions - self._settled or (
                self._is_overdue(status) and opened >= self._round.backoff
            ):
                self._open(status)
        elif opened > 2 * PATIENCE_SECONDS:  # The coordinator is a casualty too.
            self._open(status)
        if self._round.coordinator is not None:
            self._pending = suspicions

    def close_store(self) -> None:
        """Tell the others to stop asking, or each would log a broken connection."""
        self._ended |= {
            r for r, status in self._read(range(self._terms.size)).items() if status.left
        }
        audience = self._terms.size - len(self._ended | self.dead() | {self._terms.rank})
        self._store.set("round", _encode(_Round(closing=True)))
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self._store.add("heard", 0) < audience and time.monotonic() < deadline:
            time.sleep(0.02)

    def _follow(self, encoded: bytes, clock: float) -> None:
        round_, previous = _Round(**json.loads(encoded)), self._round
        if round_.closing:
            self._store.add("heard", 1)
            raise StoreClosed
        if round_.verdict is not None:
            self._announce(round_)
        if round_ == previous:
            return
        self._round, self._round_at = round_, clock
        if previous.coordinator is not None and round_.coordinator is None:
            self._settled = self._pending
            self.clean_rounds += 1

    def _announce(self, round_: _Round) -> None:
        """Print once a machine. A launcher ends all its ranks when one exits, and the store
        with them, so stay until the others have heard."""
        with suppress(RuntimeError):
            if self._store.add(f"printed/{self._machine}", 1) == 1 and round_.verdict:
                log(round_.verdict)
            heard, deadline = self._store.add("heard", 1), time.monotonic() + _FAREWELL_SECONDS
            while heard < round_.audience and time.monotonic() < deadline:
                time.sleep(0.05 + self._terms.size / 4096)
                heard = self._store.add("heard", 0)
        raise Stalled

    def _publish(self, status: Status) -> None:
        status = replace(status, silence=self._silence, differs=self._differs)
        if self._round.coordinator is not None:
            status = replace(status, check=self._round.number, processes=self.processes())
        if self._round.coordinator is not None or status.left:
            status = self._observer.in_detail(status, self._round.disputed)
        self._store.set(f"status/{self._terms.rank}", status.encode())

    def _read(self, ranks: Iterable[int]) -> dict[int, Status]:
        wanted = set(ranks)
        # Reading a key that is missing would wait for it.
        self._joined |= {r for r in wanted - self._joined if self._store.check([f"status/{r}"])}
        present = sorted(wanted & self._joined)
        values = self._store.multi_get([f"status/{rank}" for rank in present]) if present else []
        return {rank: Status.decode(value) for rank, value in zip(present, values, strict=True)}

    def _listen(self, clock: float) -> None:
        """Time the next rank's heartbeat, and compare digests with each channel's neighbours."""
        own, size = self._terms.rank, self._terms.size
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
        """Each is worth one stall check, at once."""
        found: set[object] = set()
        if self._differs:
            found.add(("mismatch", self._round.number))
        if status.error:
            found.add(("error", *((wait.channel, wait.number) for wait in status.waits)))
        if self._silence and self._silence[1] >= self._terms.silence_limit - PATIENCE_SECONDS:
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
        timeout = self._terms.timeout
        return longest >= min(timeout, LONG_WAIT_SECONDS) or max(status.still, silence) >= timeout

    def _open(self, status: Status) -> None:
        disputed = self._differs[0] if self._differs else None
        number, sighted = self._round.number + 1, self._round.sighted
        self._propose(_Round(number, self._terms.rank, disputed, sighted=sighted), status.clock)
        self._publish(status)

    def _propose(self, round_: _Round, clock: float) -> None:
        """Replace the round, unless another rank has just done so."""
        self._follow(self._store.compare_set("round", _encode(self._round), _encode(round_)), clock)

    def _coordinate(self, clock: float) -> None:
        terms, number = self._terms, self._round.number
        evidence = Evidence(self._read(range(terms.size)), terms.size, number, terms.timeout)
        overtime = clock - self._round_at - PATIENCE_SECONDS
        if evidence.silent and overtime < 0:
            return
        findings = evidence.findings()
        if stall := next((finding for finding in findings if finding.due <= 0), None):
            if stall.fleeting and stall.text != self._round.sighted:  # Look again in a moment.
                self._propose(_Round(number, backoff=1.0, sighted=stall.text), clock)
                return
            lines = [f"stalled: {terms.describe(stall.rank)} {stall.text}"]
            lines += details(stall.rank, evidence.answers, evidence.silent, evidence.awaited)
            errors = [(r, s.error) for r, s in evidence.answers.items() if s.error]
            lines += [f"  the backend told rank {rank}: {error}" for rank, error in errors[:1]]
            excused = evidence.statuses.get(stall.rank, Status()).excused
            audience = len(evidence.answers.keys() - evidence.left)
            verdict = "" if excused else "\n".join(lines)
            self._propose(_Round(number, verdict=verdict, audience=audience), clock)
            return
        # A new stall check would wait for the silent all over again.
        if evidence.silent and any(overtime + f.due < PATIENCE_SECONDS - 1 for f in findings):
            return
        long = min(terms.timeout, LONG_WAIT_SECONDS)
        if slow := next((finding for finding in findings if finding.waited >= long), None):
            log(f"waiting: {terms.describe(slow.rank)} {slow.text}")
        waits = (wait for status in evidence.answers.values() for wait in status.waits)
        dues = [finding.due for finding in findings]
        dues += [terms.timeout - wait.seconds for wait in waits if wait.seconds < terms.timeout]
        self._propose(_Round(number, backoff=min([long, *dues])), clock)


def _encode(round_: _Round) -> str:
    return json.dumps(asdict(round_))
