"""YAML, JSON and TOML files, as people save them."""

import codecs
import json
import re
import tomllib
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from megazero.errors import UsageError

MAX_FILE_BYTES = 2**20

_JSON_STRING = r'"(?:[^"\\\n]|\\.)*"'
_JSON_COMMENT = re.compile(_JSON_STRING + r"|(//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z))", re.DOTALL)
_JSON_LIBERTY = re.compile(_JSON_STRING + r"|(,(?=\s*[}\]])|\b(?:True|False|None)\b)")
_STRICT_JSON = {",": " ", "True": "true", "False": "false", "None": "null"}
_TOML_BOOLEAN = re.compile(r"^([\w \t-]+=[ \t]*)(True|False|TRUE|FALSE)\b", re.MULTILINE)


def read_mapping(file: str | PathLike[str], *, syntax: str | None = None) -> dict[str, Any]:
    """A file's keys and values. `syntax` is a suffix; by default the file's own, else YAML's."""
    content = _read_text(file)
    parse = {".json": _json, ".toml": _toml}.get(syntax or Path(file).suffix.lower(), _yaml)
    try:
        mapping = parse(content)
    except ValueError as error:
        raise UsageError(f"{file}: {error}") from None
    except RecursionError:
        raise UsageError(f"{file}: its values are nested too deeply") from None
    if not isinstance(mapping, dict):
        raise UsageError(f"{file}: expected keys with values, not a list or a single value")
    return mapping


def _read_text(file: str | PathLike[str]) -> str:
    try:
        with Path(file).open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{file} is larger than 1 MiB, the limit for a file of settings")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        decoded = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file}: line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in decoded:
        raise UsageError(f"{file} is not text in UTF-8; save the file as UTF-8")
    if not decoded.strip():
        raise UsageError(f"{file} is empty")
    # Text pasted from a web page brings no-break spaces, which look like spaces in any editor.
    return re.sub(r"\r\n?", "\n", decoded).replace("\N{NO-BREAK SPACE}", " ")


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


def _json(content: str) -> Any:
    # Comments, trailing commas and Python's constants go; every position stays where it was.
    strict = _JSON_COMMENT.sub(lambda m: re.sub(r".", " ", m[0]) if m[1] else m[0], content)
    strict = _JSON_LIBERTY.sub(lambda m: _STRICT_JSON[m[1]] if m[1] else m[0], strict)
    try:
        return json.loads(strict, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        raise _syntax_error("JSON", error.msg, content, error.lineno) from None


def _toml(content: str) -> Any:
    try:
        return tomllib.loads(_TOML_BOOLEAN.sub(lambda m: m[1] + m[2].lower(), content) + "\n")
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).partition(" (at ")
        line = re.match(r"line (\d+)", place)
        problem = problem.replace("Cannot overwrite a value", "the key is repeated")
        last = content.rstrip().count("\n") + 1
        raise _syntax_error("TOML", problem, content, int(line[1]) if line else last) from None


def _yaml(content: str) -> Any:
    """Scalars stay text for their flags to read: YAML 1.1 misreads 1e-4, 010, 1:32 and no."""
    import yaml

    def value_of(node: yaml.Node, depth: int) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if depth == 3:  # No setting is this deep, and aliases could make it vast.
            return {}
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, depth + 1) for item in node.value]
        return _unique((str(value_of(k, 3)), value_of(v, depth + 1)) for k, v in node.value)

    try:
        root = yaml.compose(content, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _syntax_error("YAML", str(error.problem), content, line) from None
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    mapping = None if root is None else value_of(root, 0)
    return {} if mapping is None else mapping
