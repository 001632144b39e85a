"""Failures of a checkpoint's files, and how one rank's failure reaches the others."""

from collections.abc import Callable
from typing import TypeVar

from megazero.distributed.topology import Topology
from megazero.errors import RunError, UsageError

Result = TypeVar("Result")


class DamagedCheckpoint(UsageError):
    """Its files are not the ones that were saved. A load may fall back to an older one."""


def together(topology: Topology, activity: str, work: Callable[[], Result]) -> Result:
    """Do `work`, which must not communicate. If it fails on any rank, all raise that error."""
    kinds = (DamagedCheckpoint, UsageError, RunError)
    cause, problem = None, None
    try:
        with topology.watchdog.busy(activity):
            result = work()
    except kinds as error:
        problem = [isinstance(error, kind) for kind in kinds].index(True), str(error)
    except Exception as error:
        cause, rank = error, topology.grid.describe(topology.world.rank)
        reason = str(error) if isinstance(error, OSError) else repr(error)
        problem = kinds.index(RunError), f"{activity} failed on {rank}: {reason}"
    for theirs in topology.world.all_gather_object(problem):
        if theirs is not None:
            raise kinds[theirs[0]](theirs[1]) from cause
    return result


def on_first_rank(topology: Topology, activity: str, work: Callable[[], Result]) -> Result:
    """`together`, with `work` on rank 0 only. Its result is broadcast, so it must fit JSON."""
    result = together(topology, activity, work if topology.world.rank == 0 else lambda: None)
    return topology.world.broadcast_object(result)
