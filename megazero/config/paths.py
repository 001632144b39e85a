"""Paths that a command writes to or resumes from: they must name a place on this machine."""

import os
import re
from pathlib import Path

from megazero.config.values import expand

# With one slash too, which is what pathlib leaves of a URL. fsspec chains schemes with "::".
_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+:/")
_VARIABLE = re.compile(r"\$(?:[A-Za-z_]\w*|\d|\{[^}$]*\}?|\([^)$]*\)?)")


def path_problem(name: str) -> str | None:
    """Why the expanded `name` is not what its writer meant, to follow it in a message."""
    if _URL.match(name):
        return (
            "is a URL, but only local paths work; name a folder on a disk or a mounted file "
            "system, and copy to or from it with your storage's own tool"
        )
    if variable := _VARIABLE.search(name):
        plain = re.fullmatch(r"\$\w+|\$\{\w+\}", variable[0])
        cause = "is not set; export it" if plain else "only a shell expands; use $NAME"
        return f"has {variable[0]}, which {cause}, or write the path out"
    if name.startswith("~"):
        return f"starts with {name.partition('/')[0]}, which is no user's home; write the path out"
    return None


def local_path(name: str | os.PathLike[str]) -> Path:
    """`name`, expanded. What already exists under the literal name is taken as it is."""
    literal = os.fspath(name)
    if os.path.lexists(literal):
        return Path(literal)
    expanded = expand(literal)
    if (problem := path_problem(expanded)) and not os.path.lexists(expanded):
        raise ValueError(f"{literal} {problem}")
    return Path(expanded)
