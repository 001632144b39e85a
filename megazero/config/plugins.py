"""A user's own model and dataset: named by a flag, or handed to `megazero.pretrain`."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from megazero.config.values import SWITCH, Kind, integer, number, suggestion, text
from megazero.errors import UsageError


@dataclass(frozen=True)
class Plugin:
    """One that a flag names reaches the ranks as that name, so it need not pickle."""

    flag: str
    reference: str | None = None  # FILE.py:NAME or package.module:NAME.
    given: Any = None

    def __str__(self) -> str:
        return f"{self.flag} {self.reference}" if self.reference else f"the {self.flag[2:]}"

    def load(self) -> Any:
        if self.reference is None:
            return self.given
        source, _, name = self.reference.rpartition(":")
        if not (source and name.isidentifier()):
            raise UsageError(f"{self} must have the form FILE.py:NAME or package.module:NAME")
        module = self._file(Path(source)) if source.endswith(".py") else self._module(source)
        if not hasattr(module, name):
            public = [own for own in vars(module) if not own.startswith("_")]
            raise UsageError(f"{self}: {source} defines no {name}{suggestion(name, public)}")
        return getattr(module, name)

    def _file(self, path: Path) -> ModuleType:
        if not path.is_file():
            raise UsageError(f"{self}: there is no file {path}")
        return _run_file(path.resolve())

    def _module(self, name: str) -> ModuleType:
        if str(Path.cwd()) not in sys.path:  # As under `python -m`.
            sys.path.append(str(Path.cwd()))
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise UsageError(f"{self}: {error}") from None


@functools.cache
def _run_file(path: Path) -> ModuleType:
    """Under a name of its own, so that a `tokenizers.py` hides no library."""
    name = f"_megazero_plugin_{_run_file.cache_info().currsize}_{path.stem}"
    found = importlib.util.spec_from_file_location(name, path)
    assert found is not None and found.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    sys.path.append(str(path.parent))  # It may import its neighbours.
    found.loader.exec_module(module)
    return module


def _options(raw: object) -> dict[str, Any]:
    if isinstance(raw, Mapping):
        return {str(key): value for key, value in raw.items()}
    words = raw if isinstance(raw, list | tuple) else str(raw).split()
    return dict(str(word).split("=", 1) for word in words)


OPTIONS = Kind("KEY=VALUE ...", "words of the form KEY=VALUE", _options, many=True)
_OPTION_KINDS = {
    bool: SWITCH,
    int: integer(-(2**63) + 1),
    float: number("a number", lambda _: True),
    str: text("TEXT"),
}


def read_options(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Each value is read as its default's type."""
    options = dict(defaults)
    for key, raw in given.items():
        if key not in defaults:
            known = f"; it has {', '.join(defaults)}" if defaults else ""
            raise UsageError(f"--model-options: the model has no option {key}{known}")
        try:
            options[key] = _OPTION_KINDS[type(defaults[key])].read(raw)
        except ValueError as error:
            raise UsageError(f"--model-options: {key} {error}") from None
    return options
