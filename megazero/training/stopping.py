"""Why a run stops before its last iteration."""

import time

from megazero.config.run import CheckpointConfig
from megazero.distributed.watchdog.watchdog import Watchdog
from megazero.errors import RunError
from megazero.training.trainer import Flags, StepReport


class Stopping:
    """A rank raises a flag, the step's sum carries it, and all ranks stop at that step."""

    def __init__(self, config: CheckpointConfig, watchdog: Watchdog) -> None:
        self._config, self._watchdog = config, watchdog
        self._started = time.monotonic()

    def flags(self, writing: bool) -> Flags:
        minutes = self._config.exit_minutes
        out_of_time = minutes is not None and time.monotonic() - self._started > 60 * minutes
        return Flags(self._watchdog.termination_requested, out_of_time, writing)

    def verdict(self, report: StepReport, last_iteration: int) -> str | None:
        """What to tell the user, if the run stops here."""
        config, stopped = self._config, f"stopped at iteration {report.iteration}"
        if report.flags.terminated:
            if config.save is None:
                raise RunError(f"{stopped} by SIGTERM; without --save, nothing is kept")
            return f"{stopped} by SIGTERM"
        if report.iteration == last_iteration:
            return None
        if report.flags.out_of_time:
            return f"{stopped} by --exit-duration-in-mins {config.exit_minutes:g}"
        if config.exit_interval and report.iteration % config.exit_interval == 0:
            return f"{stopped} by --exit-interval {config.exit_interval}"
        return None
