"""megazero.replace_deepspeed. It imports neither torch nor the libraries that it serves."""

import functools
import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from megazero import __version__
from megazero.compat.names import MODULES, VERSION, advice_for
from megazero.compat.patches import PATCHES
from megazero.errors import UsageError
from megazero.log import logger

# On import, these look for DeepSpeed, and leave out what needs it.
_CLIENTS = ("accelerate.utils", "transformers.integrations.deepspeed")


def replace_deepspeed() -> None:
    """From now on `import deepspeed` gives megazero, in this process and its data workers.

    Call it before deepspeed, accelerate or transformers' models and Trainer are imported.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if imported := [name for name in ("deepspeed", *_CLIENTS) if name in sys.modules]:
        raise UsageError(
            f"{imported[0]} has been imported already. Call megazero.replace_deepspeed() at the "
            "top of the script, or start the script with `megazero launch`"
        )
    install()
    sys.path.insert(1, str(Path(__file__).with_name("workers")))  # The first is the script's.
    if os.environ.get("RANK", "0") == "0":
        logger.warning(f"`import deepspeed` gives megazero {__version__} in this job")


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(metadata.DistributionFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in PATCHES:
            spec = PathFinder.find_spec(name, path)
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = _PatchingLoader(name, spec.loader.path)
                return spec
        if name.partition(".")[0] != "deepspeed":
            return None
        if name not in MODULES:
            # All modules are packages, so `from module import missing` ends here too.
            raise ModuleNotFoundError(_lacking(name))
        return ModuleSpec(name, self, origin="megazero", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            __getattr__=functools.partial(_look_up, module.__name__),
            __all__=list(MODULES[module.__name__]),
        )

    def find_distributions(self, context: Any = None) -> Iterable[metadata.Distribution]:
        return [_Distribution()] if getattr(context, "name", None) == "deepspeed" else []


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {VERSION}\n"
        return fields if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path


def _look_up(module: str, name: str) -> object:
    if (qualified := f"{module}.{name}") in MODULES:
        return importlib.import_module(qualified)
    if name not in MODULES[module]:
        raise AttributeError(_lacking(qualified))
    home, _, attribute = MODULES[module][name].partition(":")
    found = importlib.import_module(home)
    return getattr(found, attribute) if attribute else found


def _lacking(name: str) -> str:
    return f"megazero stands in for DeepSpeed, and has no {name}; {advice_for(name)}"


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        PATCHES[module.__name__](module)
