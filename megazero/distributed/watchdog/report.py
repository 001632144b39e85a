"""The text of a diagnosis."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby

from megazero.distributed.watchdog.status import Status, Wait
from megazero.log import prefixed

_MAX_STATES = 16
_MAX_STACKS = 8


def log(text: str) -> None:
    """Straight to the descriptor: a stuck thread may hold the lock of sys.stderr."""
    with suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        stderr.write(prefixed(text) + "\n")


def ranks(numbers: Iterable[int]) -> str:
    """As in "rank 2", or "ranks 0-3, 7"."""
    ordered = sorted(numbers)
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' if len(ordered) > 1 else ''} {spans}"


def at_step(step: int | None) -> str:
    return "" if step is None else f" at step {step}"


def operation(wait: Wait) -> str:
    return (
        f"{wait.signature}, operation {wait.number} of the {wait.group} group{at_step(wait.step)}"
    )


def details(
    culprit: int,
    answers: Mapping[int, Status],
    silent: Collection[int],
    awaited: Mapping[tuple[str, int], Collection[int]],
) -> Iterator[str]:
    """What each rank is doing and its stack, the culprit first. Ranks that agree share a line."""
    states: dict[str, list[int]] = defaultdict(list)
    stacks: dict[str, list[int]] = defaultdict(list)
    if silent:
        states["no answer"] += silent
    for rank, status in sorted(answers.items(), key=lambda item: (item[0] != culprit, item[0])):
        for state in _states(status, awaited):
            states[state].append(rank)
        if status.stack:
            stacks[status.stack].append(rank)
    for state, members in list(states.items())[:_MAX_STATES]:
        yield f"  {ranks(members)}: {state}"
    if len(states) > _MAX_STATES:
        yield f"  and {len(states) - _MAX_STATES} more states"
    for stack, members in list(stacks.items())[:_MAX_STACKS]:
        yield f"  stack of {ranks(members)}, innermost last:\n{stack}"
    if len(stacks) > _MAX_STACKS:
        yield f"  and {len(stacks) - _MAX_STACKS} more stacks"


def _states(status: Status, awaited: Mapping[tuple[str, int], Collection[int]]) -> Iterator[str]:
    for wait in status.waits:
        those = awaited.get((wait.channel, wait.number))
        yield f"in {operation(wait)}{f', waiting for {ranks(those)}' if those else ''}"
    if not status.waits:
        idle = "computing on its GPU" if status.computing else "not in any operation"
        doing = "exited" if status.left else status.busy or idle
        yield f"{doing}{at_step(status.step)}"
