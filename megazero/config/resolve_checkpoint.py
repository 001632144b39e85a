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
    return CheckpointConfig(
        save=settings["save"],
        load=settings["load"],
        save_interval=interval,
        keep=settings["keep_checkpoints"] or (1 if retained else None),
        async_save=settings["async_save"],
        finetune=settings["finetune"],
        load_optimizer=not settings["no_load_optim"],
        override_schedule=settings["override_opt_param_scheduler"],
        exit_interval=settings["exit_interval"],
        exit_minutes=settings["exit_duration_in_mins"],
        step=settings["ckpt_step"],
        retain_interval=retained,
        pretrained=settings["pretrained_checkpoint"],
        exit_on_missing=settings["exit_on_missing_checkpoint"],
    )
