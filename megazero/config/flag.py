"""What one entry of the flag table says."""

from dataclasses import dataclass
from typing import Literal

from megazero.config.values import SWITCH, Kind

Assignment = tuple[str, object]  # A flag's name and a value.


@dataclass(frozen=True)
class Flag:
    name: str  # With underscores, as in a file.
    kind: Kind
    help: str  # For a hint or a refused flag, the reason.
    default: object = None
    aliases: tuple[str, ...] = ()
    negation: str | None = None  # A second switch that turns this one off.
    implies: Assignment | None = None
    needs: Assignment | None = None  # Or it is dropped. True: any value. A tuple: any of these.
    saved: bool = True  # False where the flags that it resolves into say it all.
    status: Literal["works", "hint", "refused"] = "works"
    harmless: tuple[str, ...] = ()  # A refused flag's values that ask for nothing.

    @property
    def fallback(self) -> object:
        return False if self.kind is SWITCH and self.default is None else self.default


@dataclass(frozen=True)
class FlagGroup:
    title: str
    flags: tuple[Flag, ...]


def key_of(spelling: str) -> str:
    return spelling.strip().lstrip("-").replace("-", "_")


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelled(assignment: Assignment) -> str:
    """As it is typed on a command line."""
    name, value = assignment
    if isinstance(value, tuple):
        return f"{dashed(name)} {' or '.join(value)}"
    if isinstance(value, bool):
        return dashed(name) if value else f"{dashed(name)}=false"
    return " ".join(map(str, [dashed(name), *(value if isinstance(value, list) else [value])]))
