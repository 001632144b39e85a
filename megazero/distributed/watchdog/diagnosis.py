"""From every rank's `Status` to the culprit. No clocks and no communication."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from megazero.distributed.watchdog.flight_recorder import WARM_UP
from megazero.distributed.watchdog.report import at_step, operation, ranks
from megazero.distributed.watchdog.status import Status, Wait

START_UP_SECONDS = 60.0  # Imports take this long on some ranks, whatever the timeout.
STARVATION_SECONDS = 5.0  # A loaded machine holds a rank up for this long, whatever the timeout.
SET_UP = "set-up"  # The channel of the calls that make groups.

_Place = tuple[str, int]  # A channel, and a number in it.


@dataclass(frozen=True)
class Finding:
    rank: int
    text: str  # Follows the rank's name.
    due: float = 0.0  # Seconds until it is a stall, if nothing changes.
    waited: float = math.inf  # For how long it has held others up.
    fleeting: bool = False  # It may be the moment at which a long, sound wait ends.


class Evidence:
    """`statuses` has the last heartbeat of each rank that ever sent one."""

    def __init__(
        self, statuses: Mapping[int, Status], size: int, check: int, timeout: float
    ) -> None:
        self.statuses, self._timeout = statuses, timeout
        self._limit = max(timeout, STARVATION_SECONDS)
        self.answers = {r: s for r, s in sorted(statuses.items()) if s.check == check}
        self.left = {rank for rank, status in statuses.items() if status.left}
        self._processes = {r: state for s in self.answers.values() for r, state in s.processes}
        self._dead = {r for r, state in self._processes.items() if state == "gone"} - self.left
        self.silent = set(range(size)) - self.answers.keys() - self.left - self._dead
        self._absent = self.left | self._dead | self.silent
        self._present = {r: s for r, s in self.answers.items() if r not in self._absent}
        self._waiters: dict[_Place, dict[int, Wait]] = defaultdict(dict)
        for rank, status in self._present.items():
            # A host that waits while its GPU stands in a kernel is not held up by its peers.
            for wait in () if status.computing else status.waits:
                self._waiters[wait.channel, wait.number][rank] = wait
        self.awaited = {place: self._awaited_at(place) for place in self._waiters}

    def findings(self) -> list[Finding]:
        """Causes come before their effects."""
        found = [*self._mismatches(), *self._departures(), *self._silences()]
        found += [*self._stragglers(), *self._hung_gpus(), *self._deadlocks()]
        if not any(finding.waited >= self._limit for finding in found):
            found += self._stuck_transfers()
        return found or list(self._standstill())

    def _awaited_at(self, place: _Place) -> set[int]:
        channel, number = place
        members = set(next(iter(self._waiters[place].values())).members)
        reached = {r for r in members if self._last(r).reached.get(channel, 0) >= number}
        # A kernel that does not end can keep the operation beside it from getting any SM.
        computing = {r for r in members & self._present.keys() if self._present[r].computing}
        return members - reached or members & (self._dead | self.silent) or computing

    def _last(self, rank: int) -> Status:
        return self.statuses.get(rank) or Status()

    def _held_up_by(self, rank: int) -> tuple[float, str]:
        """The longest wait for `rank`, in seconds and as the end of a sentence."""
        held = [self._waiters[place] for place, those in self.awaited.items() if rank in those]
        if not held:
            return 0.0, ""
        waiters = max(held, key=lambda waits: max(wait.seconds for wait in waits.values()))
        wait = max(waiters.values(), key=lambda wait: wait.seconds)
        verb = "waits" if len(waiters) == 1 else "wait"
        return wait.seconds, f"; {ranks(waiters)} {verb} for it in {operation(wait)}"

    def _mismatches(self) -> Iterator[Finding]:
        for key in sorted({key for status in self.statuses.values() for key in status.histories}):
            histories = {
                r: s.histories[key] for r, s in self.statuses.items() if key in s.histories
            }
            by_signature: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
            for rank, history in sorted(histories.items()):
                for number, signature in enumerate(history.signatures, history.first):
                    by_signature[number][signature].append(rank)
            disputed = [number for number in by_signature if len(by_signature[number]) > 1]
            if not disputed:
                continue
            number = min(disputed)
            # The minority is wrong; between equals, the one that departs from the routine.
            odd, *others = sorted(
                by_signature[number].items(),
                key=lambda same: (
                    len(same[1]),
                    sum(
                        same[0] in seen
                        for earlier, seen in by_signature.items()
                        if earlier < number
                    ),
                ),
            )
            signature, (rank, *_) = odd
            history = histories[rank]
            theirs = " and ".join(f"{ranks(members)} issued {other}" for other, members in others)
            yield Finding(
                rank,
                f"issued {signature} as operation {number} of the {history.group} group"
                f"{at_step(history.steps[number - history.first])}, where {theirs}",
            )
        for rank, status in self.answers.items():
            if status.differs:
                key, peer = status.differs
                yield Finding(
                    rank,
                    f"and rank {peer} issued different operations in the "
                    f"{status.histories[key].group} group, before those that they remember",
                )

    def _departures(self) -> Iterator[Finding]:
        """A rank may end at any time, as long as nobody needs it."""
        failed = [status for status in self.answers.values() if status.error]
        cut_short = {rank for status in failed for wait in status.waits for rank in wait.members}
        alarmed = bool(failed) or any(status.terminated for status in self.answers.values())
        for rank in (*sorted(self._dead), *sorted(self.left)):
            waited, effect = self._held_up_by(rank)
            last = self._last(rank)
            if rank in self._dead and (effect or alarmed):
                text = f"died on {last.host}, last seen{at_step(last.step) or ' running'}{effect}"
                # A rank that skips Python's exit looks dead, while its last operation ends.
                yield Finding(rank, text, 0 if alarmed else 1 - waited)
            elif effect or rank in cut_short:
                how = f" after {last.terminated}" if last.terminated else ""
                yield Finding(rank, f"has exited{how}{at_step(last.step)}{effect}")

    def _silences(self) -> Iterator[Finding]:
        measured = dict(s.silence for s in self.answers.values() if s.silence)
        # Each rank listens to the next, so of a machine's ranks only the first is timed.
        longest = max((measured.get(rank, 0.0) for rank in self.silent), default=0.0)
        failed = any(status.error for status in self.answers.values())
        for rank in sorted(self.silent):
            seconds, last = measured.get(rank, longest), self._last(rank)
            waited, effect = self._held_up_by(rank)
            state, due = self._processes.get(rank), 0 if failed else self._limit - seconds
            if rank not in self.statuses:
                due = max(self._timeout, START_UP_SECONDS) - seconds
                yield Finding(rank, f"has not joined the job in {seconds:.0f} s", due, waited)
            elif state == "running" and last.busy:
                yield Finding(rank, f"is {last.busy}{effect}", math.inf, waited)
            else:
                cause = {
                    "stopped": "its process is frozen by a signal or a debugger",
                    "running": "its process is in a call that holds the GIL",
                    None: "it is frozen, dead or cut off",
                }[state if state != "gone" else None]
                text = f"on {last.host} has been silent for {seconds:.0f} s{at_step(last.step)}"
                yield Finding(rank, f"{text}: {cause}{effect}", due, waited)

    def _stragglers(self) -> Iterator[Finding]:
        """Ranks that others wait for, and that wait for nobody."""
        for rank in sorted(set().union(*self.awaited.values()) - self._absent):
            status = self.answers[rank]
            if (status.waits and not status.computing) or self._is_hung(status):
                continue
            waited, effect = self._held_up_by(rank)
            if status.busy:
                yield Finding(rank, f"is {status.busy}{effect}", math.inf, waited)
            else:
                text = f"has not communicated for {status.idle:.0f} s{at_step(status.step)}{effect}"
                yield Finding(rank, text, self._limit - min(waited, status.idle), waited)

    @staticmethod
    def _is_hung(status: Status) -> bool:
        """Whether its GPU accounts for its delay. A host in a loop keeps giving it new work."""
        return not status.busy and status.computing > status.idle / 2

    def _hung_gpus(self) -> Iterator[Finding]:
        """One that others wait for, or any if all are stuck."""
        present, awaited = self._present, set().union(*self.awaited.values())
        stuck = {rank: min(status.computing, status.idle) for rank, status in present.items()}
        if suspects := [r for r, s in present.items() if r in awaited and self._is_hung(s)]:
            rank = max(suspects, key=stuck.__getitem__)
            seconds, (waited, _) = stuck[rank], self._held_up_by(rank)
        elif waited := min((status.computing for status in present.values()), default=0.0):
            rank, seconds = min(present), min(stuck.values())
        else:
            return
        # Streams can share a hardware queue, where an operation that waits for a peer holds up
        # the compute behind it. That peer is then either busy, or stuck at an earlier place.
        excused = any(status.busy and not status.waits for status in present.values())
        rank = self._furthest_behind(rank)
        status, (_, effect) = present[rank], self._held_up_by(rank)
        how = "its driver does not answer" if status.unanswered else "a kernel does not end"
        text = (
            f"on {status.host} has a GPU that has been stuck for {status.computing:.0f} s"
            f"{at_step(status.step)}: {how}{effect}"
        )
        yield Finding(rank, text, math.inf if excused else self._limit - seconds, waited)

    def _furthest_behind(self, rank: int) -> int:
        """Go from a stuck GPU to one that has not reached an operation that it has, and so on."""
        stuck = {r: status.reached for r, status in self._present.items() if status.computing}
        while reached := stuck.pop(rank, None):
            behind = (
                peer
                for peer, theirs in stuck.items()
                if any(theirs.get(key, number) < number for key, number in reached.items())
            )
            rank = next(behind, rank)
        return rank

    def _deadlocks(self) -> Iterator[Finding]:
        cycles = set(self._waiters)
        while True:  # Drop the waits that lead into or out of the cycles.
            waiting = {rank for place in cycles for rank in self._waiters[place]}
            awaited = {rank for place in cycles for rank in self.awaited[place]}
            tight = {
                p for p in cycles if self.awaited[p] & waiting and awaited & {*self._waiters[p]}
            }
            if tight == cycles:
                break
            cycles = tight
        if not cycles:
            return
        waits = [
            (len(self._waiters[place]), wait.repeats, -len(self.awaited[place]), rank, wait)
            for place in sorted(cycles)
            for rank, wait in self._waiters[place].items()
            if rank in awaited
        ]
        # As in a mismatch: the smallest set of ranks, then the one that departs from the routine.
        *_, rank, wait = min(waits, key=lambda entry: entry[:4])
        waited, effect = self._held_up_by(rank)
        shortest = min(entry[-1].seconds for entry in waits)
        text = f"is in {operation(wait)}, which its peers do not join{effect}"
        yield Finding(rank, text, self._limit - shortest, waited)

    def _stuck_transfers(self) -> Iterator[Finding]:
        for place, waiters in self._waiters.items():
            if not self.awaited[place]:
                # Where the driver hangs, nothing shows that the GPU has really arrived.
                rank = max(waiters, key=lambda r: (self.answers[r].unanswered, waiters[r].seconds))
                wait = waiters[rank]
                shortest = min(other.seconds for other in waiters.values())
                text = (
                    f"is in {operation(wait)}, which {ranks(wait.members)} have all started and "
                    "which does not finish: suspect the network between them, or a GPU"
                )
                if self.answers[rank].unanswered:
                    text += "; this rank's driver does not answer"
                connecting = wait.channel.startswith((SET_UP, WARM_UP)) or wait.number == 1
                limit = max(self._limit, START_UP_SECONDS if connecting else 0)
                yield Finding(rank, text, limit - shortest, wait.seconds, fleeting=True)

    def _standstill(self) -> Iterator[Finding]:
        present = self._present
        still = min((status.still for status in present.values()), default=0.0)
        if len(present) > 1 and still >= self._timeout:
            rank, status = next(iter(present.items()))
            doing = f"is {status.busy}, and " if status.busy else ""
            text = f"{doing}has not communicated for {still:.0f} s{at_step(status.step)}"
            yield Finding(rank, f"{text}, nor has any other", math.inf)
