"""Flag values merged from all sources, with the problems and notices that resolving them finds."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any, NoReturn, TypeVar

from megazero.config.flag import Flag, dashed, spelled
from megazero.config.flags import ALTERNATIVES, WORKING
from megazero.config.model import ModelConfig
from megazero.config.setting import settings_of
from megazero.config.sources import Source, from_mapping
from megazero.config.values import listing
from megazero.errors import UsageError

Result = TypeVar("Result")


class _Unresolved(Exception):
    """A step cannot go on, for a reason that is already among the problems."""


class Settings:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.notices: list[str] = []
        self.saved_runs: list[Source] = []  # The sources that are a run's own settings.
        self.objects: dict[str, object] = {}  # The model and dataset of `megazero.pretrain`.
        self.stored_model: ModelConfig | None = None  # An evaluation starts from its checkpoint's.
        self.left_to_import: set[str] = set()  # Fields that --init-from-hf decides, and no flag.
        self.epoch: int | None = None  # The samples that the chats are packed into, once known.
        self._values: dict[str, Any] = {}
        self._given: set[str] = set()
        self._invalid: set[str] = set()
        self._incomplete = False

    def overlay(self, source: Source, *, given: bool = True) -> None:
        """Put `source` above all so far. A command's own defaults do not count as `given`."""
        for names in ALTERNATIVES:
            if any(source.values.get(name, False) is not False for name in names):
                self.drop(*names)
        for name in source.cleared | {name for name, x in source.values.items() if x is False}:
            self._withdraw_implication(name)
        self.drop(*source.cleared)
        self._values |= source.values
        self._given |= source.values.keys() if given else set()
        self._invalid |= source.invalid
        self._incomplete |= source.unreadable
        self.problems += source.problems
        self.notices += source.notices
        self.saved_runs += [source] if source.saved_by_a_run else []

    def with_defaults(self, defaults: Mapping[str, object]) -> "Settings":
        """A copy, with these values below all its sources."""
        copy = deepcopy(self)
        stated = self._invalid | {name for name, x in self._values.items() if x is not False}
        stated |= {name for names in ALTERNATIVES if stated.intersection(names) for name in names}
        values = from_mapping(defaults, "defaults").values
        copy.settle({name: value for name, value in values.items() if name not in stated})
        return copy

    def _withdraw_implication(self, name: str) -> None:
        """A flag that is turned off takes with it what it had turned on."""
        implies = WORKING[name].implies if self._values.get(name) else None
        if implies and self._values.get(implies[0]) == implies[1]:
            self.drop(implies[0])

    def __getitem__(self, name: str) -> Any:
        if name in self._invalid:
            raise _Unresolved
        return self._values.get(name, WORKING[name].fallback)

    def build(self, config_type: type[Result], **resolved: object) -> Result:
        """A config from the flags that its fields declare. `resolved` gives the other fields."""
        declared = settings_of(config_type).items()
        return config_type(**{name: self[s.flags[0].name] for name, s in declared} | resolved)

    def given(self, name: str) -> bool:
        return name in self._given

    def settle(self, values: Mapping[str, object]) -> None:
        """Record derived values, so that the saved settings state them."""
        self._values |= values

    def drop(self, *names: str) -> None:
        for name in names:
            self._values.pop(name, None)
            self._given.discard(name)

    def ignore(self, name: str, reason: str) -> None:
        if self.given(name) and self._values[name] is not False:
            self.notices.append(f"{dashed(name)} has no effect {reason}")
        self.drop(name)

    def ignore_changed(self, name: str, reason: str) -> None:
        """For a flag whose default the saved settings state, so that they draw no notice."""
        if self[name] != WORKING[name].fallback:
            self.ignore(name, reason)

    def drop_ineffective(self, flags: Iterable[Flag] = WORKING.values()) -> None:
        for flag in flags:
            if flag.needs and not self._effective(flag.name) and not self._incomplete:
                self.ignore(flag.name, f"without {spelled(flag.needs)}")

    def _effective(self, name: str) -> bool:
        needs = WORKING[name].needs
        if needs is None or needs[0] in self._invalid:
            return True
        value = self[needs[0]]
        wanted = needs[1] if isinstance(needs[1], tuple) else (needs[1],)
        met = value is not None and value is not False if needs[1] is True else value in wanted
        return met and self._effective(needs[0])

    def one_of(self, *names: str) -> str | None:
        """Which of these exclusive flags is set."""
        used = [name for name in names if self[name]]
        if len(used) > 1:
            self.fail(f"{listing(map(dashed, used), 'and')} exclude each other; keep one")
        return used[0] if used else None

    def require(self, *names: str) -> None:
        missing = [n for n in names if n not in self._values and n not in self._invalid]
        if not self._incomplete:
            self.problems += [f"{dashed(name)} is required" for name in missing]
        if missing:
            raise _Unresolved

    def lack(self, problem: str) -> NoReturn:
        """Fail for want of a flag, in silence if an unreadable file may well hold it."""
        if self._incomplete:
            raise _Unresolved
        self.fail(problem)

    def fail(self, problem: str) -> NoReturn:
        self.problems.append(problem)
        raise _Unresolved

    def attempt(self, step: Callable[..., Result], *inputs: object) -> Result | None:
        """`step(self, *inputs)`, or None if it fails or an earlier step has left an input None."""
        if any(value is None for value in inputs):
            return None
        try:
            return step(self, *inputs)
        except UsageError as error:
            self.problems.append(str(error))
        except _Unresolved:
            pass
        return None

    def saved(self) -> dict[str, object]:
        names = (name for name, flag in WORKING.items() if flag.saved and self._effective(name))
        return {name: self[name] for name in names if self[name] is not None}
