"""From flags to a CheckpointConfig."""

from megazero.config.run import CheckpointConfig
from megazero.config.settings import Settings


def resolve_checkpoint(settings: Settings) -> CheckpointConfig:
    interval, retained = settings["save_interval"], settings["save_retain_interval"]
    if retained and not interval:
        settings.fail(f"--save-retain-interval {retained} needs --save-interval")
    if retained and retained % interval:
        settings.fail(
            f"--save-retain-interval {retained} is not a multiple of --save-interval {interval}; "
            f"use {-(-retained // interval) * interval}"
        )
    return settings.build(
        CheckpointConfig,
        keep=settings["keep_checkpoints"] or (1 if retained else None),
        load_optimizer=not settings["no_load_optim"],
    )
