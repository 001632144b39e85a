"""Why a run stops before its last iteration."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megazero.config.run import CheckpointConfig
from megazero.distributed.rendezvous import leave_hooks
from megazero.distributed.signals import ECHO_SECONDS, StoppedBySignal
from megazero.distributed.watchdog.report import log
from megazero.distributed.watchdog.stall_check import PATIENCE_SECONDS
from megazero.distributed.watchdog.watchdog import Watchdog
from megazero.errors import RunError
from megazero.training.trainer import Signals, StepReport

# A folder through which a batch script and its run talk, as no signal passes torchrun unharmed.
# The script makes `stop` in it, and a run that the same command would carry on makes `unfinished`.
_CONTROL_DIR = "MEGAZERO_CONTROL_DIR"


class Stopping:
    """A rank raises a flag, the step's all-reduce carries it, and all ranks stop at that step.

    Until `Watchdog.catch_termination` there is nothing to save, and a signal ends the job at once.
    A job that only evaluates stays in that state until it has its result.
    """

    def __init__(self, config: CheckpointConfig, watchdog: Watchdog) -> None:
        self._config, self._watchdog = config, watchdog
        self._started = time.monotonic()
        self.notice: Callable[[str], None] = log  # Called on the last rank, from another thread.
        self._trained_to_end = self._ended = False
        self._control: Path | None = None
        if os.environ.get(_CONTROL_DIR) and os.environ.get("LOCAL_RANK", "0") == "0":
            self._control = Path(os.environ[_CONTROL_DIR])
            with suppress(OSError):  # The folder may be on the script's node only.
                (self._control / "unfinished").unlink()  # Of a failed attempt.
        watchdog.listen_for_signals()
        leave_hooks.append(self._end)
        self._answer = threading.Thread(target=self._acknowledge, name="megazero-stop", daemon=True)
        self._answer.start()

    def signals(self, writing: bool) -> Signals:
        if self._control and os.access(file := self._control / "stop", os.F_OK):
            self._watchdog.stop.request(f"the file {file}")
        minutes = self._config.exit_minutes
        out_of_time = minutes is not None and time.monotonic() - self._started > 60 * minutes
        terminated = self._watchdog.termination_requested
        # The final evaluation is cut short. A start that has trained nothing does not ask for
        # another, or an evaluation that outlasts the time limit would be requeued for ever.
        if terminated and self._trained_to_end:
            self._ask_for_restart("stopped in the final evaluation")
        return Signals(terminated, out_of_time, writing)

    def exit_reason(self, report: StepReport, last_iteration: int) -> str | None:
        """What to tell the user, if the run stops here."""
        config, unfinished = self._config, report.iteration < last_iteration
        self._trained_to_end = not unfinished
        if report.signals.terminated:
            self._answer.join(PATIENCE_SECONDS)  # The cause comes with a heartbeat.
            cause = self._watchdog.stop.cause or "a signal"
        elif unfinished and report.signals.out_of_time:
            cause = f"--exit-duration-in-mins {config.exit_minutes:g}"
        elif unfinished and config.exit_interval and report.iteration % config.exit_interval == 0:
            cause = f"--exit-interval {config.exit_interval}"
        else:
            return None
        stopped = f"stopped at iteration {report.iteration} by {cause}"
        if report.signals.terminated and config.save is None:
            lost = f"{stopped}; without --save, nothing is kept"
            raise StoppedBySignal(lost, signal.SIGINT) if cause == "SIGINT" else RunError(lost)
        self._ask_for_restart(stopped)  # Even the last step leaves the final evaluation to do.
        return stopped

    def _ask_for_restart(self, reason: str) -> None:
        if self._control and _resumes_itself(self._config):
            with suppress(OSError):
                (self._control / "unfinished").write_text(f"{reason}\n")

    def _end(self, _timeout: float) -> None:
        self._ended = True
        self._watchdog.catch_termination()

    def _acknowledge(self) -> None:
        """Say so at once: the step, and the save, may take minutes."""
        watchdog = self._watchdog
        cause = watchdog.await_stop()
        if cause == "SIGINT":
            time.sleep(ECHO_SECONDS)  # Any Ctrl-C that follows the notice is a second one.
        if not watchdog.is_last_rank:
            return
        if self._ended:
            plan = "the run has ended, and is closing its logs"
        elif self._trained_to_end:
            plan = "training is complete, and any evaluation ends at its next batch"
        elif self._config.save is None:
            plan = "stopping after this step"
        else:
            plan = "saving after this step, then stopping"
        again = " (Ctrl-C again quits at once)" if cause == "SIGINT" else ""
        self.notice(f"asked to stop by {cause}: {plan}{again}")


def _resumes_itself(config: CheckpointConfig) -> bool:
    """As `choose_start` decides. Any other command would train the same iterations for ever."""
    return bool(config.save and (config.load or config.pretrained))
