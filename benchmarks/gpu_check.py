"""Everything that needs a GPU to be believed, as one table: `make gpu-check`.

It needs pytest and no network. Each part has processes of its own and a time limit, so a part that
faults or hangs costs only its row, and the whole ends within eight minutes.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.table import Table

_SECONDS = 460
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1


@dataclass(frozen=True)
class Part:
    name: str
    command: str  # What follows `python -m`.
    share: float  # Of the time that is left when it starts.
    # Tests spend their time compiling, on one core each. A benchmark has the card to itself.
    test_processes: int | None = None

    @property
    def commands(self) -> list[str]:
        if (count := self.test_processes) is None:
            return [self.command]
        return [f"{self.command} -p tests.kernels.share --share {i}/{count}" for i in range(count)]


_TESTS = "pytest -q -p no:cacheprovider --tb=line --disable-warnings"
PARTS = (
    Part(
        "kernels' values, and 2^31 elements",
        f"{_TESTS} tests/kernels --ignore tests/kernels/test_target_chips.py "
        "--ignore tests/kernels/test_benchmark.py",
        0.35,
        test_processes=min(_CORES, 13),
    ),
    Part(
        "training, offload and overlap",
        f"{_TESTS} tests/training/test_on_device.py",
        0.3,
        test_processes=min(-(-_CORES // 2), 4),
    ),
    Part("kernels beside PyTorch's", "benchmarks.kernel_bench", 0.5),
    Part("GPT 1.3B, bf16", "benchmarks.step_bench", 1.0),
)


class _Process:
    """It writes to files: a full pipe would stop it while another process is waited for."""

    def __init__(self, command: str, stack: ExitStack) -> None:
        self._files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)]  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", *command.split()],
            stdout=self._files[0],
            stderr=self._files[1],
            start_new_session=True,
        )
        stack.callback(self._end)

    def _end(self) -> None:
        with suppress(ProcessLookupError):  # With any ranks that it started.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def outcome(self, deadline: float) -> tuple[str, list[str]]:
        """The verdict, and its output. Unless it passed, its last errors follow."""
        try:
            verdict = "FAIL" if self._process.wait(deadline - time.monotonic()) else "pass"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
            self._end()
        for file in self._files:
            file.seek(0)
        output, errors = (f.read().decode(errors="replace").strip() for f in self._files)
        return verdict, output.splitlines() + (
            [] if verdict == "pass" else errors.splitlines()[-3:]
        )


def run_part(part: Part, seconds: float) -> tuple[str, str]:
    """The verdict, and what it printed that matters."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        processes = [_Process(command, stack) for command in part.commands]
        outcomes = [process.outcome(deadline) for process in processes]
    if part.test_processes is None:
        ((verdict, lines),) = outcomes
        return verdict, "\n".join(lines)
    counts, problems = Counter[str](), []
    for verdict, lines in outcomes:
        for count, kind in re.findall(r"(\d+) (passed|failed|skipped)\b", "\n".join(lines)):
            counts[kind] += int(count)
        problems += [] if verdict == "pass" else lines[-12:]
    verdicts = {verdict for verdict, _ in outcomes}
    worst = next(verdict for verdict in ("FAIL", "OUT OF TIME", "pass") if verdict in verdicts)
    return worst, "\n".join([", ".join(f"{n} {kind}" for kind, n in counts.items()), *problems])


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
