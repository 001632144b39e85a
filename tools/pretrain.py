"""`megazero pretrain` and `pretrain_gpt.py`. Heavy imports wait until the settings are good."""

import os
from collections.abc import Sequence

from megazero.config.command_line import launched_world_size
from megazero.config.reference import pretrain_help


def main(argv: Sequence[str]) -> int:
    if "-h" in argv or "--help" in argv:
        print(pretrain_help())
        return 0
    from megazero.training.job import prepare_job

    launched = launched_world_size()
    job = prepare_job(argv, launched)
    if (rank := job.config.runtime.dry_run_rank) is not None:
        from megazero.diagnostics.dry_run import report_dry_run

        if not launched or os.environ["RANK"] == "0":
            report_dry_run(job, rank)
        return 0
    from megazero.distributed.launcher import launch
    from megazero.training.loop import train

    config = job.config
    if launched or config.layout.world_size == 1:
        train(job)
        return 0
    return launch(config.layout.world_size, train, job, backend=config.runtime.distributed_backend)
