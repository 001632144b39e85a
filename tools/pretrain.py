"""`megazero pretrain` and `pretrain_gpt.py`. Heavy imports wait until the settings are good."""

import os
import pickle
from collections.abc import Callable, Mapping, Sequence

from megazero.config.command_line import launched_world_size
from megazero.config.reference import pretrain_help
from megazero.config.settings import Settings
from megazero.distributed.orphans import end_with_launcher
from megazero.errors import UsageError


def main(
    argv: Sequence[str],
    objects: Mapping[str, object] | None = None,
    check: Callable[[Settings], None] | None = None,
) -> int:
    """`objects` are the model and the dataset that a script gives in place of flags."""
    if "-h" in argv or "--help" in argv:
        print(pretrain_help())
        return 0
    end_with_launcher()  # Before the slow imports: an orphan cannot tell who started it.
    from megazero.training.capacity import check_capacity
    from megazero.training.job import prepare_job

    launched = launched_world_size()
    job = prepare_job(argv, launched, objects, check)
    if (rank := job.config.runtime.dry_run_rank) is not None:
        from megazero.diagnostics.dry_run import report_dry_run

        if not launched or os.environ["RANK"] == "0":
            report_dry_run(job, rank)
        return 0
    check_capacity(job.config, launched=bool(launched))
    from megazero.distributed.launcher import launch
    from megazero.metrics.wandb_client import last_seconds
    from megazero.training.loop import train

    config = job.config
    if launched or config.layout.world_size == 1:
        train(job)
        return 0
    _require_picklable(objects or {})
    ranks, backend = config.layout.world_size, config.runtime.distributed_backend
    upload = last_seconds() if config.logging.wandb_project else 0
    return launch(ranks, train, job, backend=backend, upload_seconds=upload)


def _require_picklable(objects: Mapping[str, object]) -> None:
    for name, value in objects.items():
        try:
            pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"the {name} cannot be sent to the ranks that this process starts ({error}); "
                f"define its classes and functions at the top of a file, or name it with --{name}"
            ) from None
