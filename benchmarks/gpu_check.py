"""Everything that needs a GPU to be believed, as one table: `make gpu-check`.

It needs pytest and no network. Each part is a process of its own with a time limit, so a part that
faults or hangs costs only its row, and the whole ends within eight minutes.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.table import Table

_SECONDS = 460


@dataclass(frozen=True)
class Part:
    name: str
    command: str  # What follows `python -m`.
    share: float  # Of the time that is left when it starts.
    prints_figures: bool = False


_TESTS = "pytest -q -p no:cacheprovider --tb=line"
PARTS = (
    Part(
        "kernels' values, and 2^31 elements",
        f"{_TESTS} tests/kernels --ignore tests/kernels/test_compiled_code.py "
        "--ignore tests/kernels/test_benchmark.py",
        0.4,
    ),
    Part("training, offload and overlap", f"{_TESTS} tests/training/test_on_device.py", 0.35),
    Part("kernels beside PyTorch's", "benchmarks.kernel_bench", 0.45, prints_figures=True),
    Part("GPT 1.3B, bf16", "benchmarks.step_bench", 1.0, prints_figures=True),
)


def run_part(part: Part, seconds: float) -> tuple[str, str]:
    """The verdict, and what it printed that matters."""
    command = [sys.executable, "-u", "-m", *part.command.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
            verdict = "FAIL" if process.returncode else "pass"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):  # With any ranks that it started.
                os.killpg(process.pid, signal.SIGKILL)
        if verdict == "OUT OF TIME":
            output, errors = process.communicate()
    lines = output.strip().splitlines()
    if verdict != "pass":
        return verdict, "\n".join([*lines[-12:], *errors.strip().splitlines()[-3:]])
    return verdict, "\n".join(lines if part.prints_figures else lines[-1:])


def main() -> int:
    if not torch.cuda.device_count():
        print("gpu-check needs a GPU and none is visible; `make test` does not", file=sys.stderr)
        return 2
    deadline, verdicts = time.monotonic() + _SECONDS, []
    table = Table("part", "verdict", "result", show_lines=True)
    for part in PARTS:
        print(f"{part.name} ...", file=sys.stderr, flush=True)
        verdict, result = run_part(part, part.share * (deadline - time.monotonic()))
        verdicts.append(verdict)
        table.add_row(part.name, verdict, result)
    card = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    table.title = f"{card}, torch {torch.__version__}"
    Console(markup=False, width=None if sys.stdout.isatty() else 160).print(table)
    return int(set(verdicts) != {"pass"})


if __name__ == "__main__":
    sys.exit(main())
