"""Text in JSON, TOML or YAML, parsed in a time that grows no faster than its length.

Each parser raises a ValueError whose text follows the file's name in a message.

Text pasted from a web page brings no-break spaces, which look like spaces in any editor. Between
tokens they count as spaces. Inside a value, such as a path, they stay.
"""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from typing import Any

MAX_VALUES = 70_000
MAX_DEPTH = 32
_MAX_CHARACTERS = 2**22  # Only aliases can make a file's values longer than the file.
_MAX_DIGITS = 400
_MAX_TOML_KEYS = 2000
_MAX_YAML_TAGS = 100
_NO_BREAK = "\N{NO-BREAK SPACE}"

_TOO_MANY = f"it has more than {MAX_VALUES:,} keys and values, the limit for a file of settings"
_TOO_DEEP = f"its values are nested too deeply; the limit is {MAX_DEPTH} levels"
_TOO_LONG = f"it has a number of more than {_MAX_DIGITS} digits"

# A string that is never closed matches too, or the search would start again at each quote in it.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_JSON_COMMENTS = re.compile(_STRING + r"|((?:(?://[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z))\s*)++)", re.S)
_JSON_EXTENSIONS = re.compile(_STRING + r"|(,(?=\s*+[}\]])|\b(?:True|False|None)\b|\xa0)", re.S)
_STRICT_JSON = {",": " ", _NO_BREAK: " ", "True": "true", "False": "false", "None": "null"}
_TOML_BOOLEAN = re.compile(r"^([\w \t-]++=[ \t]*+)(True|False|TRUE|FALSE)\b", re.MULTILINE)
_TOML_TEXT = re.compile(  # Its four kinds of string, and comments.
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|' + _STRING + r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*",
    re.S,
)
_TOML_NO_BREAKS = re.compile(_TOML_TEXT.pattern + r"|(\xa0++)", re.S)
_TOML_DEEP_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{MAX_DEPTH}}}")
_YAML_INDENT = re.compile(r"^[ \xa0]++", re.MULTILINE)
_YAML_NULLS = ("", "~", "null", "Null", "NULL")


def parse_json(content: str) -> Any:
    if content.count('"') > 4 * MAX_VALUES:
        raise ValueError(_TOO_MANY)
    # Comments, trailing commas and Python's constants go; every line stays where it was.
    strict = _JSON_COMMENTS.sub(lambda m: " " + "\n" * m[0].count("\n") if m[1] else m[0], content)
    if strict.count(",") > 2 * MAX_VALUES:
        raise ValueError(_TOO_MANY)
    strict = _JSON_EXTENSIONS.sub(lambda m: _STRICT_JSON[m[1]] if m[1] else m[0], strict)
    try:
        return _bounded(json.loads(strict, object_pairs_hook=_unique, parse_int=_integer))
    except json.JSONDecodeError as error:
        raise _syntax_error("JSON", error.msg, content, error.lineno) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def parse_toml(content: str) -> Any:
    if _NO_BREAK in content:
        content = _TOML_NO_BREAKS.sub(lambda m: " " if m[1] else m[0], content)
    # tomllib is slow for each value, and quadratic in a dotted key's parts, so they are counted.
    structure, texts = _TOML_TEXT.subn("", content)
    if max(texts + content.count("\\"), structure.count(","), structure.count(".")) > MAX_VALUES:
        raise ValueError(_TOO_MANY)
    if _TOML_DEEP_KEY.search(structure):
        raise ValueError(_TOO_DEEP)
    if structure.count("=") + structure.count("[") > _MAX_TOML_KEYS:
        raise ValueError(f"it has more than {_MAX_TOML_KEYS:,} keys and lists, the limit for TOML")
    if re.search(rf"\b\d\w{{{_MAX_DIGITS}}}", structure):
        raise ValueError(_TOO_LONG)
    strict = _TOML_BOOLEAN.sub(lambda m: m[1] + m[2].lower(), content)
    try:
        return _bounded(tomllib.loads(strict + "\n"))
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).partition(" (at ")
        line = re.match(r"line (\d+)", place)
        problem = problem.replace("Cannot overwrite a value", "the key is repeated")
        last = content.rstrip().count("\n") + 1
        raise _syntax_error("TOML", problem, content, int(line[1]) if line else last) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def parse_yaml(content: str) -> Any:
    """Scalars stay text for their flags to read: YAML 1.1 misreads 1e-4, 010, 1:32 and no."""
    spaced = content.replace(_NO_BREAK, " ")
    value = _load_yaml(spaced)  # First, because it enforces the limits that the scanner needs.
    return value if spaced == content else _load_yaml(_with_scalars_of(content, spaced))


def _with_scalars_of(content: str, spaced: str) -> str:
    """`spaced`, with each scalar as `content` has it. Only the scanner knows where one ends."""
    import yaml

    content = _YAML_INDENT.sub(lambda m: " " * len(m[0]), content)  # A scalar may span lines.
    pieces, done = [], 0
    for token in yaml.scan(spaced, Loader=_yaml_loader()):
        if isinstance(token, yaml.ScalarToken):
            start, end = token.start_mark.index, token.end_mark.index
            pieces += [spaced[done:start], content[start:end]]
            done = end
    return "".join(pieces) + spaced[done:]


def _yaml_loader() -> Any:
    import yaml

    return getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _load_yaml(content: str) -> Any:
    import yaml

    if content.count("%TAG") > _MAX_YAML_TAGS:  # libyaml compares each with all before it.
        raise ValueError(f"it has more than {_MAX_YAML_TAGS} %TAG directives, the limit")
    # Events, not nodes: the limits then hold while the text is read, and libyaml's composer,
    # which overflows the C stack on deep nesting, never runs.
    events = yaml.parse(content, Loader=_yaml_loader())
    try:
        documents = _YamlBuilder(events).documents()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # A newer libyaml meets a limit of its own first.
            raise ValueError(_TOO_DEEP) from None
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _syntax_error("YAML", str(error.problem), content, line) from None
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    return {} if documents in ([], [None]) else documents[0]


class _YamlBuilder:
    """Builds values from the parser's events. An alias counts as all that it stands for."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # With its values and characters.
        self._values = self._characters = 0

    def documents(self) -> list[Any]:
        import yaml

        documents: list[Any] = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent) and documents:
                raise ValueError(f"line {_line(event)} starts a second document; keep one")
            if isinstance(event, yaml.NodeEvent):
                documents.append(self._value(event, 0))
        return documents

    def _value(self, event: Any, depth: int) -> Any:
        import yaml

        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ValueError(f"line {_line(event)} has *{event.anchor}, which is not defined")
            value, *size = self._anchors[event.anchor]
            self._count(*size, aliased=True)
            return value
        values, characters = self._values, self._characters
        self._count(1, len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            null = event.implicit[0] and event.value in _YAML_NULLS
            value = None if null or str(event.tag).endswith(":null") else event.value
        elif depth == MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        else:
            value = []
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                value.append(self._value(inner, depth + 1))
            if isinstance(event, yaml.MappingStartEvent):
                keys = (str(_bounded(key)) for key in value[::2])
                value = _unique(zip(keys, value[1::2], strict=True))
        if event.anchor:
            self._anchors[event.anchor] = (
                value,
                self._values - values,
                self._characters - characters,
            )
        return _bounded(value) if depth == 0 else value

    def _count(self, values: int, characters: int, *, aliased: bool = False) -> None:
        self._values += values
        self._characters += characters
        if self._characters > _MAX_CHARACTERS:
            raise ValueError("its aliases expand to more than 4 MiB, the limit")
        if self._values > MAX_VALUES:
            raise ValueError(f"with its aliases expanded, {_TOO_MANY}" if aliased else _TOO_MANY)


def _line(event: Any) -> int:
    return event.start_mark.line + 1


def _bounded(root: Any) -> Any:
    """`root`, if it is within the limits."""
    level, count = [root], 0
    for _ in range(MAX_DEPTH + 1):
        lists = (x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list))
        level = [item for items in lists for item in items]
        count += len(level)
        if count > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        if not level:
            return root
    raise ValueError(_TOO_DEEP)


def _integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ValueError(_TOO_LONG)
    return int(digits)


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key} is repeated; keep one")
        mapping[key] = value
    return mapping


def _syntax_error(syntax: str, problem: str, content: str, line: int) -> ValueError:
    shown = "".join(content.split("\n")[line - 1 : line]).strip()[:80]
    return ValueError(f"line {line} is not valid {syntax} ({problem}): {shown}".rstrip(": "))
