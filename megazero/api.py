"""`megazero.pretrain`: the command, for a script that brings its own model or data."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from megazero import cli
from megazero.tools import pretrain as command

if TYPE_CHECKING:
    from megazero.data.custom import DatasetContext
    from megazero.models.spec import ModelSpec


def pretrain(
    argv: Sequence[str] | None = None,
    *,
    model: "ModelSpec | None" = None,
    dataset: "Callable[[DatasetContext], Any] | None" = None,
) -> None:
    """Do all that `megazero pretrain` does with `argv`, by default the script's own arguments.

    It returns when the run has ended well, and otherwise exits with the command's status.
    """
    if isinstance(argv, str):
        raise TypeError("argv must be a list of words; shlex.split makes one from a command line")
    words = sys.argv[1:] if argv is None else [str(word) for word in argv]
    given = {"model": model, "dataset": dataset}
    objects = {name: value for name, value in given.items() if value is not None}
    if status := cli.run(lambda: command.main(words, objects)):
        raise SystemExit(status)
