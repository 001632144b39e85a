"""Flag values from one source: a command line, a file or a mapping."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megazero.config.files import read_mapping
from megazero.config.flag import Flag, dashed, key_of, spelled
from megazero.config.flags import BY_SPELLING, LAYOUT, WORKING
from megazero.config.foreign_flags import HINTS, REFUSED
from megazero.config.values import MAX_PROBLEMS, suggestion
from megazero.errors import UsageError

_FILE_FLAGS = ("config", "topology")
_FAMILIES = {flag.name[:-1]: flag for flag in (*HINTS, *REFUSED) if flag.name.endswith("*")}
_FAMILY = re.compile(f"(?:no_|disable_)?({'|'.join(sorted(_FAMILIES, key=len, reverse=True))})")
# A run's saved settings state all of these, and no file that a person wrote does.
_ALWAYS_SAVED = {"order", "kernel_backend", "max_skipped_steps", "log_layer_grad_norms", "overlap"}
# Also a flag behind an escaped space, or with a word processor's dash: a hint would swallow it.
_FLAG = re.compile(r"\s*(--|[-\N{EN DASH}\N{EM DASH}][A-Za-z])")


@dataclass
class Source:
    values: dict[str, Any] = field(default_factory=dict)
    cleared: set[str] = field(default_factory=set)  # A file's null restores the default.
    invalid: set[str] = field(default_factory=set)  # Flags whose values are among the problems.
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    unreadable: bool = False

    @property
    def saved_by_a_run(self) -> bool:
        return self.values.keys() >= _ALWAYS_SAVED

    def add(self, flag: Flag, key: str, raw: object, label: str) -> None:
        """Take `raw` for `flag`, which was spelled `key` and is `label` in messages."""
        if flag.status != "works":
            self._add_foreign(flag, raw, label)
            return
        try:
            value = flag.kind.read(raw)
        except ValueError as error:
            self.reject(flag, f"{label} {error}")
            return
        if flag.name in _FILE_FLAGS:
            self.values.setdefault(flag.name, []).append(value)
        else:
            self.values[flag.name] = not value if key == flag.negation else value

    def reject(self, flag: Flag, problem: str) -> None:
        self.invalid.add(flag.name)
        self.problems.append(problem)

    def _add_foreign(self, flag: Flag, raw: object, label: str) -> None:
        word = str(raw).lower()
        if flag.status == "hint":
            self.notices.append(f"{label} has no effect: {flag.help}")
        elif word != "false" and word not in flag.harmless:
            self.problems.append(f"{label} is refused: {flag.help}")

    def with_implications(self) -> "Source":
        for flag in WORKING.values():
            if flag.implies and self.values.get(flag.name):
                target, implied = flag.implies
                stated = self.values.setdefault(target, implied)
                if stated != implied and not flag.needs:
                    other = spelled((target, stated))
                    self.notices.append(f"{dashed(flag.name)} has no effect beside {other}")
        return self


def from_command_line(argv: Sequence[str]) -> Source:
    source = Source()
    for spelling, arguments in _grouped(argv):
        key = key_of(spelling)
        flag = _find(key)
        if not spelling:
            source.problems.append(f"{' '.join(arguments)!r} follows no flag")
        elif flag is None:
            source.problems.append(f"unknown flag {spelling}{_likeliest(key, dashed)}")
        elif not arguments and flag.kind.metavar:
            source.reject(flag, f"{spelling} needs a value: {flag.kind.expected}")
        elif len(arguments) > 1 and not flag.kind.many:
            count = "one value" if flag.kind.metavar else "no value"
            source.reject(flag, f"{spelling} takes {count}, not {' '.join(arguments)!r}")
        elif len(arguments) > 1:
            source.add(flag, key, arguments, spelling)
        else:
            source.add(flag, key, arguments[0] if arguments else True, spelling)
    return source.with_implications()


def from_file(file: str, *, layout_only: bool = False) -> Source:
    try:
        return from_mapping(read_mapping(file), file, layout_only=layout_only)
    except UsageError as error:
        return Source(problems=[str(error)], unreadable=True)


def from_mapping(
    mapping: Mapping[str, object], origin: str, *, layout_only: bool = False
) -> Source:
    source = Source()
    seen: dict[str, str] = {}
    for spelling, raw in mapping.items():
        if len(source.problems) == MAX_PROBLEMS:
            source.problems.append(f"{origin} was not read beyond these {MAX_PROBLEMS} problems")
            source.unreadable = True
            break
        key, label = key_of(spelling), f"{origin}: {spelling}"
        flag = _find(key)
        section = isinstance(raw, dict) and key in ("model", "data")  # Not those flags.
        if flag is None or section:
            flat = "; settings go at the top level, not in sections"
            advice = flat if isinstance(raw, dict) else _likeliest(key, str)
            source.problems.append(f"{origin}: unknown key {spelling}{advice}")
        elif flag.name in seen and flag.status == "works":
            source.problems.append(f"{label} repeats {seen[flag.name]}; keep one")
        elif flag.name in _FILE_FLAGS:
            source.problems.append(f"{label} names another file; pass it as {dashed(flag.name)}")
        elif layout_only and flag.status == "works" and flag not in LAYOUT.flags:
            source.problems.append(f"{label} is not a layout key; move it to a --config file")
        else:
            seen[flag.name] = spelling
            # Python's None, unless it may be a choice: position_embedding_type has "none".
            if raw is None or (raw == "None" and "none" not in flag.kind.metavar):
                source.cleared.add(flag.name)
            else:
                source.add(flag, key, raw, label)
    return source.with_implications()


def _grouped(argv: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag with the words up to the next one. Leading words get an empty flag."""
    groups: list[tuple[str, list[str]]] = []
    for word in argv:
        if _FLAG.match(word):
            spelling, equals, value = word.lstrip().partition("=")
            groups.append((spelling, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            groups.append(("", [word]))
    return groups


def _find(key: str) -> Flag | None:
    # Megatron spells each switch that it turns off both --no-X and --disable-X.
    twin = BY_SPELLING.get(re.sub("^disable_", "no_", key))
    if flag := BY_SPELLING.get(key) or (twin if twin and twin.status != "works" else None):
        return flag
    family = _FAMILY.match(key)
    return _FAMILIES[family[1]] if family else None


def _likeliest(key: str, spell: Callable[[str], str]) -> str:
    known = BY_SPELLING.items()
    usable = (name for name, flag in known if flag.status != "refused" and "*" not in name)
    return suggestion(key.lower(), usable, spell)
