"""Which W&B run a start logs to, when WANDB_RESUME_FROM rewinds one or WANDB_FORK_FROM forks one.

Either must happen once. A requeued job still has the variable, and a second rewind would erase all
that was logged since the first. So the client writes a marker file beside the checkpoints, and a
start that finds it resumes the run that it names.
"""

import json
import os
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

REWIND, FORK = "WANDB_RESUME_FROM", "WANDB_FORK_FROM"
_RUN_AND_STEP = re.compile(r"([^?/]+)\?_step=\d+(\.\d*)?")


@dataclass(frozen=True)
class Target:
    arguments: dict[str, str]  # For wandb.init.
    fallback: dict[str, str]  # The same, if the run cannot be opened like that.
    marker: tuple[str, str] | None = None  # A path and its text, to write once the run is open.
    notice: str | None = None
    problem: str | None = None  # Why this start must not go online.


def find_target(run_id: str, save: str | None) -> Target:
    """`run_id` is the checkpoint's."""
    given_id = os.environ.get("WANDB_RUN_ID")
    usual_id = given_id or run_id
    path = Path(save, "wandb", f"branch-{quote(usual_id, safe='')}.json") if save else None
    earlier = _read_marker(path)
    resume = {"id": earlier.get("id", usual_id), "resume": "allow"}

    asked = {name: value for name in (REWIND, FORK) if (value := os.environ.get(name))}
    if not asked:
        return Target(resume, resume)
    if len(asked) > 1:
        return Target(resume, resume, problem=f"{REWIND} and {FORK} are both set")
    ((name, value),) = asked.items()
    request = f"{name}={value}"
    if earlier.get("request") == request:
        return Target(resume, resume, notice=f"an earlier start has applied {request}")
    if not (match := _RUN_AND_STEP.fullmatch(value)):
        return Target(resume, resume, problem=f"{request} is not of the form RUN_ID?_step=N")

    source = match[1]
    if name == FORK:
        own_id = given_id if given_id and given_id != source else secrets.token_hex(8)
        arguments = fallback = {"id": own_id, "fork_from": value}
    elif given_id and given_id != source:
        return Target(resume, resume, problem=f"{request} names another run than WANDB_RUN_ID")
    else:
        arguments = {"id": source, "resume_from": value}
        # A rewind that waits in an offline folder would erase what later starts log online.
        fallback = {"id": source, "resume": "allow"}
    text = json.dumps({"request": request, "id": arguments["id"]})
    return Target(arguments, fallback, (str(path), text) if path else None)


def _read_marker(path: Path | None) -> dict[str, str]:
    with suppress(OSError, ValueError):
        if path:
            return json.loads(path.read_text())
    return {}
