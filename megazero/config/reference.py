"""The flag table as text: --help, and docs/flags.md (`python -m megazero.config.reference`)."""

import re
import shutil
import textwrap
from collections.abc import Iterable
from itertools import groupby

from megazero.config.flag import Flag, dashed, spelled
from megazero.config.flags import GROUPS
from megazero.config.foreign_flags import HINTS, REFUSED

_COLUMN = 36
_USAGE = """\
usage: megazero pretrain [--nproc N] FLAGS
       torchrun ... pretrain_gpt.py FLAGS

Train a language model in any tensor x pipeline x ZeRO layout. Megatron's flags keep their
meanings; one that is not listed here gets a notice or is refused by name. A flag given twice takes
its last value, and --SWITCH=false turns off a switch that a file turns on."""


def pretrain_help() -> str:
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 80), 120)
    lines = [_USAGE]
    for group in GROUPS:
        lines += ["", f"{group.title}:"]
        for flag in group.flags:
            head = f"  {', '.join(_spellings(flag))} {flag.kind.metavar}".rstrip()
            default = "" if _default(flag) is None else f" Default: {_default(flag)}."
            body = textwrap.wrap(_meaning(flag) + default, width - _COLUMN, break_on_hyphens=False)
            if len(head) < _COLUMN - 1:
                head = head.ljust(_COLUMN) + body.pop(0)
            lines += [head, *(" " * _COLUMN + line for line in body)]
    return "\n".join(lines)


def flag_reference() -> str:
    lines = [
        "# Flags",
        "",
        "Every flag of `megazero pretrain`. [configuration.md](configuration.md) explains how",
        "flags and files combine. `python -m megazero.config.reference > docs/flags.md` writes",
        "this page.",
    ]
    for group in GROUPS:
        lines += [
            "",
            f"## {group.title}",
            "",
            "| Flag | Default | Meaning |",
            "| --- | --- | --- |",
        ]
        for flag in group.flags:
            first, *others = _spellings(flag)
            names = _code([f"{first} {flag.kind.metavar}".rstrip(), *others])
            lines.append(f"| {names} | {_default(flag) or ''} | {_marked(_meaning(flag))} |")
    lines += _foreign("Hints", "These are accepted, change nothing and get a notice.", HINTS)
    lines += _foreign(
        "Refused",
        "These stop the run before it starts, except with a value shown. `*` is any ending.",
        REFUSED,
    )
    return "\n".join(lines)


def _foreign(title: str, introduction: str, flags: Iterable[Flag]) -> list[str]:
    lines = ["", f"## {title}", "", introduction, "", "| Why | Flags |", "| --- | --- |"]
    for reason, group in groupby(flags, key=lambda flag: flag.help):
        names = (f"{dashed(flag.name)} {','.join(flag.harmless)}".rstrip() for flag in group)
        lines.append(f"| {_marked(reason[0].upper() + reason[1:])} | {_code(names)} |")
    return lines


def _spellings(flag: Flag) -> list[str]:
    return [dashed(name) for name in (flag.name, flag.negation, *flag.aliases) if name]


def _meaning(flag: Flag) -> str:
    if flag.implies:
        return f"{flag.help} Implies {spelled(flag.implies)}."
    return f"{flag.help} Needs {spelled(flag.needs)}." if flag.needs else flag.help


def _default(flag: Flag) -> str | None:
    value = flag.default
    if value is None or isinstance(value, bool):
        return "on" if value else None
    if isinstance(value, list):
        return " ".join(map(str, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _code(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`" for item in items)


def _marked(sentence: str) -> str:
    return re.sub(r"--[\w-]+", r"`\g<0>`", sentence)


if __name__ == "__main__":
    print(flag_reference())
