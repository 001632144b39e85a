"""torchrun, within this process, with its failures as an exit status and one line."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

from torch.distributed import DistError, run
from torch.distributed.elastic.agent.server import api as agent
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.utils.store import _barrier_nonblocking
from torch.distributed.launcher import api as launcher

from megazero.distributed.signals import describe_exit, exit_status
from megazero.errors import RunError


class _Agent(LocalElasticAgent):
    """A machine whose ranks have ended well waits for the others, in silence and deaf to signals.

    One that has failed would never come, so it says that it has ended too.
    """

    def _invoke_run(self, role: str = agent.DEFAULT_ROLE) -> agent.RunResult:
        result = super()._invoke_run(role)
        if result.is_failed() and (machines := self._worker_group.group_world_size):
            with suppress(DistError):  # The first machine, which has the store, may be gone.
                _barrier_nonblocking(self._store, machines, agent._TERMINAL_STATE_SYNC_ID)
        return result


def torchrun(options: Mapping[str, object], module: str, argv: Sequence[str]) -> tuple[int, str]:
    """Run `python -m module argv` on each rank. Returns the status, and why it is not 0."""
    flags = run.parse_args([*(f"--{k}={v}" for k, v in options.items()), "--module", module])
    flags.training_script_args = list(argv)  # Its parser would take some for its own flags.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    vars(launcher)["LocalElasticAgent"] = _Agent
    try:
        run.run(flags)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        code = failure.exitcode
        return exit_status(-code) if code < 0 else code, f"rank {rank} {describe_exit(code)}"
    except SignalException as error:
        return exit_status(error.sigval), f"the ranks were ended on {error.sigval.name}"
    except DistError as error:
        address = f"{flags.master_addr}:{flags.master_port}"
        raise RunError(
            f"the job could not meet at {address}: {str(error).splitlines()[0]}\n"
            "Check that every machine runs the command, and that the port is free and open."
        ) from None
    return 0, ""
