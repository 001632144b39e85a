"""`python -m tests.cuda [PYTEST ARGUMENTS]` runs tests beneath the stand-in."""

import subprocess
import sys

from tests.cuda.build import stand_in_environment


def main(arguments):
    command = [sys.executable, "-m", "pytest", *(arguments or ["tests/cuda"])]
    return subprocess.call(command, env=stand_in_environment())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
