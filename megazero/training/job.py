"""From a command line to a run that can start. All of it happens before any rank does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megazero.config.environment import unset_harmful_variables
from megazero.config.flag import dashed
from megazero.config.flags import WORKING
from megazero.config.hub import Pin
from megazero.config.model import MODEL_SETTINGS
from megazero.config.parse import ParsedRun, gather_settings
from megazero.config.run import RunConfig
from megazero.config.settings import Settings
from megazero.config.validation import check_run
from megazero.config.values import refusal
from megazero.data.chat.template import run_tokenizer
from megazero.data.sources import check_sources
from megazero.errors import UsageError
from megazero.models.registry import hf_from_model
from megazero.training.chat_flags import resolve_with_data
from megazero.training.hub_record import pin_from_checkpoint, used_pins

_LOCAL_KINDS = ("FILE", "DIR", "NAME", "PREFIX")
# All ranks have one, or none does.
_SHARED_PATHS = ("save", "load", "pretrained_checkpoint", "init_from_hf", "hf_config", "dataset")


@dataclass(frozen=True)
class Job:
    config: RunConfig  # With the vocabulary's size filled in.
    eod: int | None
    notices: tuple[str, ...]
    settings: Mapping[str, object]  # The resolved flags, as --config reads them.
    pins: Mapping[str, Pin] = field(default_factory=dict)  # Of the models that the Hub gives.
    left_to_import: frozenset[str] = frozenset()  # See ParsedRun.

    def with_model(self, **fields: Any) -> "Job":
        """With these fields of the model corrected, in the saved settings too."""
        model = replace(self.config.model, **fields)
        flags = {k: v for name in fields for k, v in MODEL_SETTINGS[name].write(model).items()}
        config = replace(self.config, model=model)
        return replace(self, config=config, settings={**self.settings, **flags})

    def common_settings(self) -> dict[str, str]:
        """What all ranks must agree on. Paths may differ between machines."""
        common = {dashed(name): "given" for name in _SHARED_PATHS if name in self.settings}
        for name, value in self.settings.items():
            if not any(word in WORKING[name].kind.metavar for word in _LOCAL_KINDS):
                common[dashed(name)] = str(value)
        common["the model's type"] = str(self.config.model.model_type)
        common["--skip-train"] = str(self.config.training.skip_train)
        for name, pin in self.pins.items():
            common[f"the Hub's revision of {name}"] = pin.revision
        return common


def prepare_job(
    argv: Sequence[str],
    world_size: int | None = None,
    objects: Mapping[str, object] | None = None,
    check: Callable[[Settings], None] | None = None,
    resolve: Callable[[Sequence[str], Settings, int | None], ParsedRun] | None = None,
) -> Job:
    """`check` and `resolve` are a command's own.

    What `check` finds lacking is all that is reported of the flags' meaning.
    """
    ignored = unset_harmful_variables()
    settings = gather_settings(argv, {}, objects)
    if check:
        settings.attempt(check)
        if settings.problems:
            raise refusal(settings.problems)
    settings.attempt(_pin_resumed_models)
    settings.attempt(_require_base)
    if resolve:
        parsed = resolve(argv, settings, world_size)
    elif settings.attempt(lambda own: own["skip_train"]):
        from megazero.training.stored_flags import resolve_evaluation  # It loads torch.

        parsed = resolve_evaluation(argv, settings, world_size)
    else:
        parsed = resolve_with_data(settings, world_size)
    config = parsed.config
    check_sources(config.data)
    tokenizer = run_tokenizer(config)
    model = replace(config.model, vocab_size=config.model.vocab_size or tokenizer.vocab_size)
    if model.vocab_size < tokenizer.vocab_size:
        raise UsageError(
            f"the model's vocabulary has {model.vocab_size} tokens and the tokenizer's "
            f"{tokenizer.vocab_size}; leave --vocab-size out, or use the model's own tokenizer"
        )
    if problems := check_run(replace(config, model=model)):
        raise refusal(problems)
    runtime, notices = config.runtime, (*parsed.notices, *ignored)
    if runtime.distributed_backend == "nccl" and not _has_gpu():
        runtime = replace(runtime, distributed_backend=None)
        notices += ("--distributed-backend nccl needs a GPU and none is visible: running on gloo",)
    if runtime.distributed_backend == "gloo" and config.layout.pipeline > 1 and _has_gpu():
        raise UsageError(
            "--distributed-backend gloo cannot send between GPUs, as a pipeline must; "
            "use nccl, or set CUDA_VISIBLE_DEVICES= to run on the CPU"
        )
    config = replace(config, model=model, runtime=runtime)
    notices += _export_notices(config)
    pins = used_pins(config)
    return Job(config, tokenizer.eod, notices, parsed.settings, pins, parsed.left_to_import)


def _export_notices(config: RunConfig) -> tuple[str, ...]:
    """Better heard now than after the training."""
    spec = config.plugins.spec
    if config.training.skip_train or (spec.has_own_layers and not spec.to_hf):
        return ()
    try:
        hf_from_model(config.model, spec)
    except UsageError as error:
        return (f"`megazero export` will refuse this model: {error}",)
    return ()


def _require_base(settings: Settings) -> None:
    trains = not (settings["skip_train"] or settings["dry_run"])
    if trains and settings["lora_rank"] and not settings["init_from_hf"]:
        settings.lack(
            "--lora-rank needs --init-from-hf, the base that its checkpoints name; "
            "`megazero export` makes one of a checkpoint"
        )


def _pin_resumed_models(settings: Settings) -> None:
    if root := settings["load"]:
        names = ("init_from_hf", "hf_config", "tokenizer_model")
        pin_from_checkpoint(Path(root), [settings[name] for name in names])


def _has_gpu() -> bool:
    import torch  # Only now: wrong settings are refused without it.

    return torch.cuda.device_count() > 0
