"""A config field, declared once with its flags and with what may change it."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from megazero.config.flag import Flag, dashed
from megazero.config.values import Kind

Flags = Mapping[str, Any]  # Values by flag name.
# What a run may do when the field differs from its checkpoint's:
#   fixed: nothing, it is refused.
#   finetune: start from the weights, but not resume.
#   free: resume, with a notice.
#   unchecked: resume, as the field only matters to a new run.
Resume = Literal["fixed", "finetune", "free", "unchecked"]


@dataclass(frozen=True)
class Setting:
    flags: tuple[Flag, ...]  # Empty where only a config.json can set the field.
    label: str  # What messages call it.
    resume: Resume
    overrides_import: bool  # Its flags may depart from the model of --init-from-hf.
    read: Callable[[Flags], Any] | None  # From all flags to the field's value.
    write: Callable[[Any], Flags]  # From the whole config back to the field's own flags.


def setting(
    *flags: Flag,
    default: Any = MISSING,
    label: str | None = None,
    resume: Resume = "fixed",
    overrides_import: bool = False,
    read: Callable[[Flags], Any] | None = None,
    write: Callable[[Any], Flags] | None = None,
) -> Any:
    """A dataclass field. Without `read` and `write`, it is its first flag's value."""

    def complete(name: str) -> Setting:
        def copied(config: Any) -> Flags:
            return {flag.name: getattr(config, name) for flag in flags[:1]}

        return Setting(
            flags,
            label or dashed(flags[0].name),
            resume,
            overrides_import,
            read or ((lambda values: values[flags[0].name]) if flags else None),
            write or copied,
        )

    if isinstance(default, dict):
        return field(default_factory=default.copy, hash=False, metadata={"setting": complete})
    return field(default=default, metadata={"setting": complete})


def option(
    name: str,
    kind: Kind,
    help: str,
    default: object = None,
    *,
    resume: Literal["free", "unchecked"] = "unchecked",
    **details: Any,
) -> Any:
    """A field outside the model's config that has one flag's value. The arguments are `Flag`'s."""
    flag = Flag(name, kind, help, default, **details)
    return setting(flag, default=flag.fallback, resume=resume)


def flags_of(config_type: type) -> tuple[Flag, ...]:
    return tuple(flag for setting in settings_of(config_type).values() for flag in setting.flags)


def settings_of(config_type: type) -> dict[str, Setting]:
    """By field name, for the fields that declare one."""
    return {f.name: f.metadata["setting"](f.name) for f in fields(config_type) if f.metadata}
