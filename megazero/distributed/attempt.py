"""How the ranks of one attempt at a job find each other in a store that outlives them.

torchrun keeps its store over a restart, with the dead ranks' addresses in it, so each attempt
needs keys of its own. Its restart count cannot name them: each machine counts for itself.

So the store holds the attempt's number, and each attempt has one slot per rank. A rank that finds
its slot taken starts the next attempt, and the waiting ranks follow. Once all slots are taken, each
rank confirms. A rank that registered and then died never confirms, so no job starts with it.
"""

import threading
import time
from typing import Any

import torch.distributed as dist

from megazero.distributed.watchdog.diagnosis import START_UP_SECONDS
from megazero.distributed.watchdog.monitor import end_process
from megazero.distributed.watchdog.processes import machine
from megazero.distributed.watchdog.report import log, ranks
from megazero.distributed.watchdog.stall_check import LONG_WAIT_SECONDS, PATIENCE_SECONDS


class Attempt:
    """One rank's part in the agreement. No call waits for another rank."""

    number: int
    store: Any  # A dist.Store, whose stubs know no `append`.
    _confirmed: bool

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        # An elastic job may come back with another size, and so with other slots.
        self._shared = dist.PrefixStore(f"megazero/{size}", store)
        self._rank, self._size = rank, size
        self._register()

    def poll(self) -> bool:
        """Whether all ranks have agreed. Then `store` holds only this attempt's keys."""
        if not self._confirmed and self.store.add("registered", 0) == self._size:
            self._check_in("confirmed")
            self._confirmed = True
        if self._confirmed and self.store.add("confirmed", 0) == self._size:
            return True
        if self._shared.add("attempt", 0) != self.number:
            self._register()
        return False

    def missing(self) -> list[int]:
        phase = "confirmed" if self._confirmed else "registered"
        present = set(map(int, self.store.get(f"{phase}/ranks").split()))
        return [rank for rank in range(self._size) if rank not in present]

    def _register(self) -> None:
        self._confirmed = False
        while True:
            self.number = self._shared.add("attempt", 0)
            self.store = dist.PrefixStore(str(self.number), self._shared)
            if self._check_in("registered"):
                return
            # Of the ranks that find their slots taken, only the first changes the number.
            self._shared.compare_set("attempt", str(self.number), str(self.number + 1))

    def _check_in(self, phase: str) -> bool:
        """False if an earlier process of this rank has done so."""
        is_first = self.store.add(f"{phase}/{self._rank}", 1) == 1
        if is_first:
            self.store.append(f"{phase}/ranks", f"{self._rank} ")
            self.store.add(phase, 1)
        return is_first


def meet(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Wait for all ranks, and return their attempt's part of `store`.

    The watchdog needs that to start, so a stall here is named, and ended, by this function.
    """
    limit, started = max(timeout, START_UP_SECONDS), time.monotonic()
    # A call to the store never returns if its host is cut off.
    last_resort = threading.Timer(
        limit + START_UP_SECONDS + 2 * PATIENCE_SECONDS, _end_without_store, (rank,)
    )
    last_resort.daemon = True
    last_resort.start()
    try:
        attempt, pause, notice = Attempt(store, rank, size), 0.001, 1
        while not attempt.poll():
            waited = time.monotonic() - started
            # Other machines restart only once their own watchdogs have timed out.
            if waited >= limit + (START_UP_SECONDS if attempt.number else 0):
                if _report(attempt, "stalled", 0, waited):
                    time.sleep(1)  # The launcher ends this machine's ranks when one exits.
                    end_process()
            elif waited >= notice * LONG_WAIT_SECONDS:
                _report(attempt, "waiting", notice, waited)
                notice += 1
            time.sleep(pause)
            pause = min(1.5 * pause, 0.05 + size / 2048)
        return attempt.store
    finally:
        last_resort.cancel()


def _report(attempt: Attempt, state: str, notice: int, waited: float) -> bool:
    """Name the missing ranks, once per machine. False if they have joined by now."""
    missing = attempt.missing()
    if missing and attempt.store.add(f"printed/{notice}/{machine()}", 1) == 1:
        verb = "has" if len(missing) == 1 else "have"
        log(f"{state}: {ranks(missing)} {verb} not joined the job in {waited:.0f} s")
    return bool(missing)


def _end_without_store(rank: int) -> None:
    log(f"stalled: rank {rank} has lost the store's host while joining the job")
    end_process()
