"""What `megazero launch` runs on each rank: python -m megazero.compat.rank KIND SCRIPT ARGS."""

import os
import runpy
import sys
from pathlib import Path

from megazero.compat.alias import replace_deepspeed


def main() -> None:
    kind, *sys.argv = sys.argv[1:]
    for theirs, ours in (
        ("CROSS_RANK", "GROUP_RANK"),
        ("CROSS_SIZE", "GROUP_WORLD_SIZE"),
        ("LOCAL_SIZE", "LOCAL_WORLD_SIZE"),
    ):
        os.environ[theirs] = os.environ[ours]  # The deepspeed launcher's names for them.
    if kind == "script" and not sys.flags.safe_path:  # As `python SCRIPT` would have it.
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    replace_deepspeed()
    if kind == "module":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
