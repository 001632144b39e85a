"""`megazero replay`: does another layout, or other hardware, compute a run's steps as it did?"""

import argparse
from collections.abc import Sequence

from megazero.config.command_line import CommandParser, destination, launched_world_size
from megazero.distributed.orphans import end_with_launcher
from megazero.errors import UsageError

_HELP = """\
usage: megazero replay --load DIR --against FILE [FLAGS]

Run a --bit-exact run's steps again from a checkpoint, and compare each with the run's own. It
writes nothing, and exits with 1 at the first step that differs.

  --load DIR                    a --save folder, or one checkpoint
  --ckpt-step N                 that iteration, and not the newest
  --against FILE                the run's --metrics-file
  --exit-interval N             stop at the next multiple of N; default: at the file's end
  --nproc N, --tp N, --pp N     any layout; default: one rank

All else defaults to the checkpoint's, but for --model and --dataset, which must be given again.
Every flag of `megazero pretrain --help` is taken."""


def main(argv: Sequence[str]) -> int:
    if "-h" in argv or "--help" in argv:
        print(_HELP)
        return 0
    end_with_launcher()
    own, flags = _parse(argv)
    from megazero.diagnostics.replay import replay
    from megazero.distributed.launcher import launch
    from megazero.training.capacity import check_capacity
    from megazero.training.job import prepare_job
    from megazero.training.stored_flags import resolve_replay

    launched = launched_world_size()
    job = prepare_job(flags, launched, resolve=resolve_replay)
    layout, runtime = job.config.layout, job.config.runtime
    check_capacity(job.config, launched=bool(launched))
    if launched or layout.world_size == 1:
        replay(job, own.against)
        return 0
    if not own.against.is_file():  # The ranks would not inherit a pipe.
        raise UsageError(f"--against {own.against} is not a file; give the run's --metrics-file")
    return launch(layout.world_size, replay, job, own.against, backend=runtime.distributed_backend)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = CommandParser("megazero replay")
    parser.add_argument("--against", required=True, type=destination)
    return parser.parse_known_args(argv)
