"""What `megazero launch` runs on each rank: python -m megazero.compat.rank KIND SCRIPT ARGS."""

import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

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
    # runpy's public calls would put this module back before the script's exit handlers have run.
    sys.modules["__main__"] = script = ModuleType("__main__")
    if kind == "module":
        vars(runpy)["_run_module_as_main"](sys.argv[0])
    else:
        script.__file__ = str(path := Path(sys.argv[0]).absolute())
        exec(compile(path.read_bytes(), path, "exec"), vars(script))


if __name__ == "__main__":
    main()
