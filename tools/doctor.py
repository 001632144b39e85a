"""`megazero doctor`: is this machine, or this job's set of machines, fit to train on?"""

from collections.abc import Sequence

from megazero.config.axes import DEFAULT_ORDER
from megazero.config.command_line import CommandParser, launched_world_size, typed
from megazero.config.environment import unset_harmful_variables
from megazero.config.limits import RANKS
from megazero.errors import UsageError
from megazero.training.capacity import check_local_ranks


def main(argv: Sequence[str]) -> int:
    parser = CommandParser(
        "megazero doctor",
        "Show versions, devices, the environment and limits, and try each kernel backend. With "
        "several ranks, also time each group of a layout and look for a slow rank.",
    )
    add, size = parser.add_argument, typed(RANKS)
    add("--nproc", type=size, metavar="N", help="local ranks to start, without a launcher")
    add("--tensor-model-parallel-size", dest="tensor", type=size, default=1, metavar="N")
    add("--context-parallel-size", dest="context", type=size, default=1, metavar="N")
    add("--pipeline-model-parallel-size", dest="pipeline", type=size, default=1, metavar="N")
    add("--expert-model-parallel-size", dest="expert", type=size, default=1, metavar="N")
    add("--order", default=DEFAULT_ORDER, help="the leftmost varies fastest (default: %(default)s)")
    flags = parser.parse_args(argv)
    launched, ignored = launched_world_size(), unset_harmful_variables()
    if launched and flags.nproc not in (None, 1, launched):
        raise UsageError(
            f"--nproc {flags.nproc} contradicts the launcher, which has started {launched} ranks; "
            "leave it out"
        )
    if not launched and flags.nproc:
        check_local_ranks(flags.nproc)
    from megazero.diagnostics.doctor import run_doctor
    from megazero.distributed.launcher import launch

    layout = flags.tensor, flags.pipeline, flags.context, flags.expert, flags.order
    if launched or flags.nproc in (None, 1):
        run_doctor(*layout, ignored)
        return 0
    return launch(flags.nproc, run_doctor, *layout, ignored)
