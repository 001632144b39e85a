"""What a rank concludes when its heartbeats fail: without the store, only whether it is stuck."""

from collections.abc import Collection
from dataclasses import dataclass

from megazero.distributed.watchdog.report import at_step, operation
from megazero.distributed.watchdog.stall_check import LONG_WAIT_SECONDS, JobInfo
from megazero.distributed.watchdog.status import Status


@dataclass(frozen=True)
class StoreHost:
    address: str
    is_rank_0: bool  # Otherwise a launcher hosts the store.


@dataclass(frozen=True)
class StoreLoss:
    culprit: int
    text: str
    is_stall: bool  # Otherwise it is only worth a notice.


def diagnose_store_loss(
    job: JobInfo,
    host: StoreHost,
    status: Status,
    seconds: float,
    dead: Collection[int],
    *,
    closed: bool,
) -> StoreLoss | None:
    """`seconds` have passed since the last heartbeat. `closed`: rank 0 has exited normally."""
    if host.is_rank_0:
        culprit = 0
        how = "died" if 0 in dead else "has exited" if closed else "does not answer"
        text = f"{how}, and was the store's host ({host.address})"
    else:
        culprit = min(dead, default=job.rank)
        death = f"died, and rank {job.rank} " if dead else ""
        text = (
            f"{death}has lost the store's host ({host.address}) for {seconds:.0f} s: "
            f"that machine or its launcher is down, or {status.host} is cut off"
        )
    text = f"{job.describe(culprit)} {text}"
    longest = max(status.waits, key=lambda wait: wait.seconds, default=None)
    is_stuck = longest and longest.seconds >= job.timeout and seconds >= job.silence_limit
    if is_stuck or status.error or (dead and status.terminated):
        where = f" in {operation(longest)}" if longest else at_step(status.step)
        return StoreLoss(culprit, f"stalled: {text}; rank {job.rank} stops{where}", True)
    if not closed and seconds >= min(job.timeout, LONG_WAIT_SECONDS):
        return StoreLoss(culprit, f"waiting: {text}", False)
    return None
