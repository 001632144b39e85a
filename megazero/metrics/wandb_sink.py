"""Weights & Biases. Its client runs in a process of its own, where it cannot hold a rank up."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megazero import __version__
from megazero.metrics import wandb_client
from megazero.metrics.summary import Summary
from megazero.metrics.tracker import Tracker
from megazero.metrics.wandb_branch import FORK, REWIND, find_target
from megazero.training.trainer import Trainer

_BACKLOG_BYTES = 64 * 2**20  # A client that has left this much unread is stuck.
_FAILED_RUN_SECONDS = 2


def _line(message: Mapping[str, object]) -> bytes:
    return json.dumps(message).encode() + b"\n"


class _Process:
    """A client, and pipes to it that never block."""

    def __init__(self, **environment: str) -> None:
        program = {"WANDB_PROGRAM": sys.argv[0], "WANDB__STATS_PID": str(os.getpid())}
        # These come as arguments instead. The client would refuse most mixtures of the two.
        decided = ("WANDB_RUN_ID", "WANDB_RESUME", REWIND, FORK)
        inherited = {name: value for name, value in os.environ.items() if name not in decided}
        self.child = subprocess.Popen(
            # -P: no module beside the script may shadow a package.
            [sys.executable, "-P", wandb_client.__file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**program, **inherited, **environment},
            start_new_session=True,  # It outlives a rank that is killed, and saves what it has.
        )
        assert self.child.stdin is not None and self.child.stdout is not None
        self._input, self._output = self.child.stdin, self.child.stdout
        os.set_blocking(self._input.fileno(), False)
        os.set_blocking(self._output.fileno(), False)
        self._unsent = bytearray()

    def exchange(self, data: bytes) -> bytes:
        """Send what the pipe takes now, and return the replies so far."""
        self._unsent += data
        with suppress(BrokenPipeError):
            del self._unsent[: self._input.write(self._unsent) or 0]
        if len(self._unsent) > _BACKLOG_BYTES:
            self.child.kill()
        self.child.poll()  # Before the read: once it has ended, no reply is still to come.
        return self._output.read() or b""

    def finish(self) -> bytes:
        """Send the rest, wait for the end, and return the last replies."""
        last = bytes(self._unsent) + wandb_client.END_OF_RUN
        try:
            return self.child.communicate(last, wandb_client.last_seconds())[0]
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()
            return b""

    def detach(self, timeout: float = 0) -> None:
        """With its input closed, the client ends by itself."""
        self._input.close()
        self._output.close()
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(timeout)


class WeightsAndBiases(Tracker):
    label = "W&B"

    def __init__(
        self, trainer: Trainer, settings: Mapping[str, object], log: Callable[[str], None]
    ) -> None:
        self._trainer, self._settings, self._log = trainer, settings, log
        self._client: _Process | None = None
        self._target = find_target(trainer.progress.run_id, trainer.config.checkpoint.save)
        self._description: dict[str, Any] = {}
        # The rows that were sent until the run is open: an offline client may have to start over.
        self._replay: bytearray | None = bytearray()
        self._offline_because: str | None = None

    def start(self, summary: Summary) -> None:
        self._description = self._describe(summary)
        if self._target.notice:
            self._log(f"W&B: {self._target.notice}")
        self._launch(offline_because=self._target.problem)

    def write(self, iteration: int, numbers: dict[str, float]) -> None:
        if self._client is not None:
            line = _line({wandb_client.AXIS: iteration, **numbers})
            if self._replay is not None:
                self._replay += line
            self._handle_replies(self._client, self._client.exchange(line))

    def close(self, failed: bool) -> None:
        """A failed run hardly waits: its error matters more."""
        while self._client is not None and not failed:
            self._handle_replies(self._client, self._client.finish())
        if self._client is not None:
            self._client.detach(_FAILED_RUN_SECONDS)

    def _launch(self, offline_because: str | None) -> None:
        target = self._target
        arguments = target.fallback if offline_because else target.arguments
        as_asked = arguments == target.arguments
        if not as_asked:
            offline_because = f"{offline_because}; {REWIND} waits for the next start"
        opening = {
            "description": self._description | arguments,
            "marker": target.marker if as_asked else None,
            "last_try": bool(offline_because),
        }
        self._offline_because = offline_because
        self._client = _Process(WANDB_MODE="offline") if offline_because else _Process()
        self._handle_replies(
            self._client, self._client.exchange(_line(opening) + (self._replay or b""))
        )

    def _handle_replies(self, client: _Process, replies: bytes) -> None:
        for kind, text in map(json.loads, replies.splitlines()):
            if kind == "notice":
                self._log(f"W&B: {text}")
            elif kind == "started":
                self._replay = None
                if reason := self._offline_because:
                    self._log(
                        f"W&B: cannot log online ({reason}); {wandb_client.sync_advice(text)}"
                    )
            elif self._replay is not None:
                # In a new process, as the old one's service may be stuck with the run's id.
                client.detach()
                self._launch(offline_because=text)
                return
        if (status := client.child.returncode) is not None:
            client.detach()
            self._client = None
            if status:  # With status 0 it has reported any problem itself.
                self._log("W&B: its client has stopped, so the run there is not complete")

    def _describe(self, summary: Summary) -> dict[str, Any]:
        """The arguments of wandb.init, but for those that say which run it is."""
        config = self._trainer.config
        logging, layout, save = config.logging, config.layout, config.checkpoint.save
        return {
            "project": logging.wandb_project,
            "name": logging.wandb_name,
            "entity": logging.wandb_entity,
            "dir": logging.wandb_dir or (save and str(Path(save, "wandb"))),
            "config": {
                **self._settings,
                "world_size": layout.world_size,
                "data_parallel_size": layout.data,
                "topology": asdict(layout),
                "device": summary.device_name,
                "parameters": summary.parameters,
                "kernels": self._trainer.kernel_choice.names,
                "megazero_version": __version__,
            },
        }
