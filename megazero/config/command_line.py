"""The argument parser that every command shares."""

import argparse
from typing import NoReturn

from megazero.config.errors import UsageError


class CommandParser(argparse.ArgumentParser):
    """Reports a wrong flag in one line, without the usage text."""

    def __init__(self, prog: str, description: str | None = None) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")
