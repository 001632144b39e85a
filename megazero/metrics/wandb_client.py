"""The process that talks to W&B. It runs as a script, and imports nothing of megazero.

Standard input brings JSON lines: the arguments of `Client._start`, then rows, then END_OF_RUN
unless the run has crashed. Standard output takes JSON lines of [kind, text]:

- "started": the run is open, and the text is its folder.
- "failed": the run cannot be opened as described, for this reason. The process ends.
- "notice": for the user.
"""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

AXIS = "iteration"
END_OF_RUN = b"end\n"
_SPARE_SECONDS = 40  # For importing the client, and for writing its files.


def server_seconds() -> float:
    """How long a run that has ended waits for the server: to connect, or for the last upload."""
    with suppress(ValueError):
        return max(0, float(os.environ.get("WANDB_FINISH_TIMEOUT", ""))) or 10
    return 10


def last_seconds() -> float:
    """Once its input has ended, the process lives no longer than this, whatever happens."""
    return 2 * server_seconds() + _SPARE_SECONDS


class Client:
    def __init__(self) -> None:
        # The client's own output, and its service's, must not get among the replies.
        self._replies = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._input_ended, self._started = threading.Event(), threading.Event()
        threading.Thread(target=self._read, daemon=True).start()

    def serve(self) -> NoReturn:
        try:
            self._log(self._start(**json.loads(self._lines.get())))
        except Exception as error:
            missing = isinstance(error, ModuleNotFoundError) and error.name == "wandb"
            cause = "the wandb package is not installed" if missing else _brief(error)
            self._reply("notice", f"{cause}; training goes on without it")
        os._exit(0)  # The client's exit handlers would wait for a server that is down.

    def _start(self, description: dict[str, Any], marker: list[str] | None, last_try: bool) -> Any:
        """`description` has the arguments of wandb.init, and `marker` a path and its text."""
        os.environ.update(
            WANDB_SILENT="true",
            WANDB_CONSOLE="off",
            WANDB_FINISH_TIMEOUT=str(server_seconds()),
            WANDB_FINISH_TIMEOUT_RAISES="true",
        )
        import wandb

        if last_try and (refused := _drop_refused(wandb, description)):
            self._reply("notice", f"the client refuses {', '.join(refused)}; logging without")
        try:
            mode = wandb.setup().settings.mode
            if online := mode not in ("offline", "dryrun", "disabled"):
                threading.Thread(target=self._limit_connecting, daemon=True).start()
            # With no terminal to prompt on, a missing login is an error like any other.
            run = wandb.init(**description, allow_val_change=True)
        except Exception as error:
            if last_try:
                raise
            self._give_up(_brief(error))
        self._started.set()
        if marker and mode != "disabled":
            self._write_marker(Path(marker[0]), marker[1])
        self._reply("started", _folder(run))
        if online:
            self._reply("notice", f"logging to {run.url}")
        return run

    def _write_marker(self, path: Path, text: str) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        except OSError as error:
            self._reply(
                "notice",
                f"cannot write {path} ({error.strerror}), so a restart would rewind or fork again",
            )

    def _limit_connecting(self) -> None:
        """While training lasts, the client's own time limit is the only one."""
        self._input_ended.wait()
        if not self._started.wait(server_seconds()):
            self._give_up("the server does not answer")

    def _give_up(self, reason: str) -> NoReturn:
        self._reply("failed", reason)
        os._exit(0)

    def _log(self, run: Any) -> None:
        # W&B drops a row whose step is not the highest yet, as after a resume from an earlier
        # checkpoint. So it counts rows by itself, and the iteration is an ordinary metric.
        run.define_metric(AXIS)
        run.define_metric("*", step_metric=AXIS)
        while (line := self._lines.get()) not in (b"", END_OF_RUN):
            run.log(json.loads(line))
        advice = sync_advice(_folder(run))
        try:
            run.finish(exit_code=0 if line == END_OF_RUN else 1)
        except TimeoutError:
            self._reply("notice", f"the server has not taken everything; {advice}")

    def _read(self) -> None:
        """Always reading, so that the rank's pipe never fills."""
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):  # A rank that is killed may leave half of one.
                self._lines.put(line)
        self._lines.put(b"")
        self._input_ended.set()
        time.sleep(last_seconds())
        os._exit(1)

    def _reply(self, kind: str, text: str) -> None:
        with suppress(BrokenPipeError):
            self._replies.write(json.dumps([kind, text]).encode() + b"\n")


def _drop_refused(wandb: Any, description: dict[str, Any]) -> list[str]:
    """Remove each variable and argument that the client will not take, and return their names."""
    refused = []
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        try:
            wandb.Settings().update_from_env_vars({name: os.environ[name]})
        except (ValueError, TypeError, wandb.Error):
            refused.append(name)
    paths = os.environ.get("WANDB_CONFIG_PATHS")
    if paths and not all(Path(path).is_file() for path in paths.split(",")):
        refused.append("WANDB_CONFIG_PATHS")
    for name in refused:
        os.environ.pop(name, None)
    for argument, setting in {"id": "run_id", "project": "project"}.items():
        try:
            wandb.Settings(**{setting: description[argument]})
        except (ValueError, wandb.Error):
            refused.append(f"the {argument} {description.pop(argument)!r}")
    return refused


def sync_advice(folder: str) -> str:
    return f"`wandb sync {folder}` uploads the run later"


def _folder(run: Any) -> str:
    return str(Path(run.dir).parent)


def _brief(error: Exception) -> str:
    lines = (str(error).strip() or type(error).__name__).splitlines()
    if "validation error" in lines[0]:  # Pydantic's: a count, then the setting and its fault.
        return ": ".join(line.partition(" [type=")[0].strip() for line in lines[1:3])[:300]
    return lines[0].rstrip(".")[:300]


if __name__ == "__main__":
    Client().serve()
