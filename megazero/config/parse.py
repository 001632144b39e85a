"""A command line and its files, resolved into a RunConfig."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from megazero.config.bit_exact import exact_layout, layout_notices
from megazero.config.deepspeed.resolve import apply_deepspeed
from megazero.config.destinations import check_paths, check_wandb
from megazero.config.fp8 import BY_TENSOR, Fp8Config
from megazero.config.limits import LONGEST_WAIT_MINUTES
from megazero.config.notices import idle_flags
from megazero.config.optimization import LossScaleConfig, OptimizerConfig, PrecisionConfig
from megazero.config.resolve_checkpoint import resolve_checkpoint
from megazero.config.resolve_data import resolve_data, resolve_tokenizer
from megazero.config.resolve_layout import resolve_data_size, resolve_layout, resolve_world
from megazero.config.resolve_model import resolve_model, resolve_plugins
from megazero.config.resolve_schedule import (
    resolve_batch,
    resolve_budget,
    resolve_lengths,
    resolve_rates,
    resolve_training,
)
from megazero.config.run import LoggingConfig, RunConfig, RuntimeConfig
from megazero.config.settings import Settings
from megazero.config.size_limits import exceeded_limits
from megazero.config.sources import Source, from_command_line, from_file, from_mapping
from megazero.config.validation import check_layout
from megazero.config.values import refusal, shortened
from megazero.errors import UsageError

_DYNAMIC_SCALE = (
    "initial_loss_scale",
    "min_loss_scale",
    "loss_scale_window",
    "hysteresis",
    "consecutive_hysteresis",
)


@dataclass(frozen=True)
class ParsedRun:
    config: RunConfig
    notices: tuple[str, ...]
    # By flag name. As a --config file they give `config` again, on a world of the same size.
    settings: dict[str, object]
    # Model fields that were left to --init-from-hf. Its weights, or a checkpoint, may correct them.
    left_to_import: frozenset[str] = frozenset()


def parse_run(
    argv: Sequence[str],
    *,
    world_size: int | None = None,
    defaults: Mapping[str, object] | None = None,
) -> ParsedRun:
    """Resolve `argv`, or raise one UsageError with every problem.

    `world_size` is the launcher's. Without it the world is --nproc, or the fewest ranks that the
    layout needs. `defaults` are flag values that every other source overrides.
    """
    return resolve_run(gather_settings(argv, defaults or {}), world_size)


def resolve_run(settings: Settings, world_size: int | None) -> ParsedRun:
    config = _resolve(settings, world_size)
    notices = dict.fromkeys(settings.notices)
    for source in settings.saved_runs if notices else ():
        for notice in _notices_of(source, config.layout.world_size):
            notices.pop(notice, None)
    notices_shown = tuple(map(shortened, notices))
    return ParsedRun(config, notices_shown, settings.saved(), frozenset(settings.left_to_import))


def _notices_of(saved_run: Source, world_size: int) -> list[str]:
    """What a run's saved settings draw on their own. That run has shown them already."""
    alone = Settings()
    alone.overlay(saved_run)
    with suppress(UsageError):
        _resolve(alone, world_size)
    return alone.notices


def _resolve(settings: Settings, world_size: int | None) -> RunConfig:
    attempt = settings.attempt
    attempt(apply_deepspeed, world_size or 0)
    attempt(_settle_synonyms)
    world = attempt(resolve_world, world_size or 0)
    data_size = attempt(resolve_data_size, world)
    plugins = attempt(resolve_plugins)
    model = attempt(resolve_model, plugins)
    settings.drop_ineffective()
    batch = attempt(resolve_batch, data_size)
    training = attempt(resolve_training, batch, attempt(resolve_budget))
    layout = attempt(resolve_layout, model, data_size)
    parts = {
        "model": model,
        "layout": layout,
        "training": training,
        "learning_rate": attempt(resolve_lengths, attempt(resolve_rates), training),
        "data": attempt(resolve_data),
        "tokenizer": attempt(resolve_tokenizer, model),
        "optimizer": attempt(_optimizer),
        "precision": (precision := attempt(_precision)),
        "checkpoint": attempt(resolve_checkpoint),
        "logging": attempt(_logging),
        "runtime": attempt(_runtime),
        "plugins": plugins,
    }
    attempt(check_paths)
    attempt(check_wandb)
    # The search for a layout that works takes long on sizes beyond the limits.
    if exceeded := list(exceeded_limits(world, model, batch, training)):
        settings.problems += exceeded
    elif model and layout and batch and (length := attempt(lambda _: settings["seq_length"])):
        assert plugins is not None
        settings.problems += check_layout(
            model,
            layout,
            seq_length=length,
            batch=batch,
            world_size=world,
            spec=plugins.spec,
            precision=precision or PrecisionConfig(),
        )
    if settings.problems:
        raise refusal(settings.problems)
    config = RunConfig(**parts)  # type: ignore[arg-type]  # A part is None only beside a problem.
    settings.notices += idle_flags(settings, config)
    if not config.precision.bit_exact:
        return config
    settings.notices += layout_notices(config.layout)
    return replace(config, layout=exact_layout(config.layout))


def gather_settings(
    argv: Sequence[str],
    defaults: Mapping[str, object],
    objects: Mapping[str, object] | None = None,
) -> Settings:
    command_line = from_command_line(argv)
    settings = Settings()
    settings.objects |= objects or {}
    settings.overlay(from_mapping(defaults, "defaults"), given=False)
    for file in command_line.values.get("config", ()):
        settings.overlay(from_file(file))
    for file in command_line.values.get("topology", ()):
        settings.overlay(from_file(file, layout_only=True))
    settings.overlay(command_line)
    return settings


def _settle_synonyms(settings: Settings) -> None:
    if settings["optimizer"] == "dist_muon":
        settings.settle({"optimizer": "muon", "use_distributed_optimizer": True})


def _optimizer(settings: Settings) -> OptimizerConfig:
    settings.one_of("muon_no_split_qkv", "muon_split_qkv_per_head")
    if settings["optimizer"] == "muon" and settings["lora_rank"]:
        settings.fail(
            "--optimizer muon does not go with --lora-rank, as an adapter's two factors are not "
            "the matrix that it changes; use --optimizer adam"
        )
    if not settings["num_experts"]:
        settings.ignore("moe_router_skip_muon", "without --num-experts")
    return settings.build(OptimizerConfig)


def _fp8(settings: Settings) -> Fp8Config | None:
    if not settings["fp8_format"]:
        return None
    if settings["lora_rank"]:
        settings.fail("--fp8-format does not go with --lora-rank; leave one of them out")
    if (recipe := settings["fp8_recipe"]) in BY_TENSOR:
        settings.notices.append(
            f"--fp8-recipe {recipe} runs as blockwise: a scale for a whole tensor would make the "
            "result depend on the micro-batch and the layout"
        )
        settings.settle({"fp8_recipe": "blockwise"})
    if settings["fp8_format"] == "hybrid":
        settings.notices.append(
            "--fp8-format hybrid runs as e4m3: scales by blocks give gradients their range, and "
            "PyTorch multiplies no e5m2 with them"
        )
        settings.settle({"fp8_format": "e4m3"})
    ends = settings["num_layers_at_start_in_bf16"], settings["num_layers_at_end_in_bf16"]
    spared = ends if settings["first_last_layers_bf16"] else (0, 0)
    return Fp8Config(settings["fp8_recipe"], settings["fp8_wgrad"], *spared)


def _precision(settings: Settings) -> PrecisionConfig:
    if settings["bit_exact"] and settings["compile"]:
        settings.fail(
            "--bit-exact does not go with --compile, which tunes its sums by the clock; leave one "
            "of them out"
        )
    exact = {name: settings[name] for name in ("bit_exact", "bit_exact_slices")}
    return replace(_float_types(settings), fp8=_fp8(settings), **exact)


def _float_types(settings: Settings) -> PrecisionConfig:
    if settings.one_of("bf16", "fp16") != "fp16":
        return PrecisionConfig("bfloat16" if settings["bf16"] else "float32")
    if settings["loss_scale"]:
        for name in _DYNAMIC_SCALE:
            settings.ignore_changed(name, "beside a fixed --loss-scale")
        return PrecisionConfig("float16", LossScaleConfig(settings["loss_scale"], dynamic=False))
    scale = LossScaleConfig(
        initial=settings["initial_loss_scale"],
        minimum=settings["min_loss_scale"],
        window=settings["loss_scale_window"],
        hysteresis=settings["hysteresis"],
        consecutive_hysteresis=settings["consecutive_hysteresis"],
    )
    if scale.minimum > scale.initial:
        settings.fail(
            f"--min-loss-scale {scale.minimum:g} is above --initial-loss-scale {scale.initial:g}; "
            "lower it"
        )
    return PrecisionConfig("float16", scale)


def _logging(settings: Settings) -> LoggingConfig:
    start, end = settings["profile_step_start"], settings["profile_step_end"]
    if start >= end:
        settings.fail(f"--profile-step-end {end} must be above --profile-step-start {start}")
    return settings.build(
        LoggingConfig, profile_steps=(start, end) if settings["profile"] else None
    )


def _runtime(settings: Settings) -> RuntimeConfig:
    return settings.build(
        RuntimeConfig,
        deterministic=settings["deterministic_mode"] or settings["bit_exact"],
        timeout_minutes=min(settings["distributed_timeout_minutes"], LONGEST_WAIT_MINUTES),
        dry_run_rank=settings["dry_run_rank"] if settings["dry_run"] else None,
    )
