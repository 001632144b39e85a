"""What every command shares: its argument parser, and how it was started."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from megazero.config.launchers import adopt_task
from megazero.config.paths import local_path
from megazero.config.values import Kind, shortened
from megazero.errors import UsageError


class CommandParser(argparse.ArgumentParser):
    """Reports a wrong flag in one line, without the usage text."""

    def __init__(self, prog: str, description: str | None = None) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def typed(kind: Kind) -> Callable[[str], Any]:
    """A kind of value as argparse's `type=`, with its own message for a wrong one."""

    def read(text: str) -> Any:
        try:
            return kind.read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


def destination(text: str) -> Path:
    """As argparse's `type=`: a path to write to, or to load a checkpoint from."""
    try:
        return local_path(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(shortened(str(error))) from None


def launched_world_size() -> int | None:
    """The number of ranks, if torchrun, srun or mpirun started this process as one of them."""
    adopt_task()
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    return int(os.environ["WORLD_SIZE"]) if launched else None
