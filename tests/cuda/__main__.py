"""`make cuda-check`. Arguments go to pytest, and then only the tests beneath the stand-in run."""

import os
import subprocess
import sys

from tests.cuda.build import private_environment, stand_in_environment

# CPU tests, with real values, of what leans most on PyTorch's and Triton's internals.
ON_THE_CPU = """
    tests/checkpoint/test_resume.py::test_a_checkpoint_of_format_1_resumes
    tests/checkpoint/test_resume.py::test_a_run_through_three_layouts_is_the_run_in_one_process
    tests/context_parallel/test_attention.py
    tests/diagnostics/test_dry_run.py
    tests/distributed/test_topology.py
    tests/engine/test_construction.py
    tests/engine/test_optimizers.py
    tests/engine/test_paths.py
    tests/experts/test_balancing.py
    tests/kernels/test_composition.py
    tests/kernels/test_optimizer.py
    tests/tensor_parallel
    tests/models/test_compiled.py
    tests/training/test_on_device.py
"""
_PYTEST = [sys.executable, "-m", "pytest"]
# A file's tests stay in one process, as they share fixtures.
_IN_PARALLEL = [*_PYTEST, "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]


def main(arguments):
    if arguments:
        os.execve(sys.executable, [*_PYTEST, *arguments], stand_in_environment())
    without_cuda = private_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    statuses = [
        subprocess.call([*_IN_PARALLEL, "tests/cuda"], env=stand_in_environment()),
        subprocess.call([*_IN_PARALLEL, *ON_THE_CPU.split()], env=without_cuda),
    ]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
