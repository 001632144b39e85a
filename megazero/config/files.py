"""YAML, JSON and TOML files, as people save them."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from megazero.config.syntax import parse_json, parse_toml, parse_yaml
from megazero.config.values import shortened
from megazero.errors import UsageError

MAX_FILE_BYTES = 2**20

_PARSERS = {".json": parse_json, ".toml": parse_toml}


def read_mapping(file: str | PathLike[str], *, syntax: str | None = None) -> dict[str, Any]:
    """A file's keys and values. `syntax` is a suffix; by default the file's own, else YAML's."""
    content = read_text(file)
    parse = _PARSERS.get(syntax or Path(file).suffix.lower(), parse_yaml)
    try:
        mapping = parse(content)
    except ValueError as error:
        raise UsageError(shortened(f"{file}: {error}")) from None
    if not isinstance(mapping, dict):
        raise UsageError(f"{file}: expected keys with values, not a list or a single value")
    return mapping


def read_text(file: str | PathLike[str]) -> str:
    try:
        with Path(file).open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{file} is larger than 1 MiB, the limit for a file of settings")
    try:
        decoded = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{file}: line {line} is not {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in decoded:
        raise UsageError(f"{file} is not text in UTF-8; save the file as UTF-8")
    if not decoded.strip():
        raise UsageError(f"{file} is empty")
    return decoded.replace("\r\n", "\n").replace("\r", "\n")
