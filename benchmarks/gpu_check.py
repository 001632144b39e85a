"""Everything that needs a GPU to be believed, as one table: `make gpu-check`.

It needs pytest and no network. Each part has processes of its own and a time limit, so a part that
faults or hangs costs only its row. benchmarks/gpu_plan.py lists the parts. Given words,
it runs only the parts that have one of them in their names.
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

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.gpu_plan import ROOT, Part, plan
from megazero.distributed.devices import local_device
from megazero.errors import UsageError


class _Process:
    """It writes to files: a full pipe would stop it while another process is waited for."""

    def __init__(self, command: str, stack: ExitStack) -> None:
        self._files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)]  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", *command.split()],
            stdout=self._files[0],
            stderr=self._files[1],
            cwd=ROOT,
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
        return verdict, "\n".join(lines[-part.last_lines :] if verdict == "pass" else lines)
    counts, problems = Counter[str](), []
    for verdict, lines in outcomes:
        for count, kind in re.findall(r"(\d+) (passed|failed|skipped)\b", "\n".join(lines)):
            counts[kind] += int(count)
        problems += [] if verdict == "pass" else lines[-12:]
    verdicts = {verdict for verdict, _ in outcomes}
    worst = next(verdict for verdict in ("FAIL", "OUT OF TIME", "pass") if verdict in verdicts)
    return worst, "\n".join([", ".join(f"{n} {kind}" for kind, n in counts.items()), *problems])


def _refusal() -> str | None:
    """Counting GPUs would not do: without CUDA, most parts would pass on the CPU."""
    try:
        on_gpu = local_device().type == "cuda"
    except UsageError as error:
        return str(error)
    return None if on_gpu else "none is visible; `make test` and `make cuda-check` need none"


def main() -> int:
    if refusal := _refusal():
        print(f"gpu-check needs a GPU: {refusal}", file=sys.stderr)
        return UsageError.exit_status
    gpus, deadline, verdicts = torch.cuda.device_count(), time.monotonic(), []
    table = Table("part", "verdict", "result", show_lines=True)
    parts = [x for x in plan(gpus) if any(word in x.name for word in sys.argv[1:] or [""])]
    if not parts:
        print(f"the parts are: {'; '.join(x.name for x in plan(gpus))}", file=sys.stderr)
        return UsageError.exit_status
    for part in parts:
        print(f"{part.name} ...", file=sys.stderr, flush=True)
        deadline += part.seconds  # It also gets what those before it have left.
        verdict, result = run_part(part, deadline - time.monotonic())
        verdicts.append(verdict)
        table.add_row(part.name, verdict, result)
    table.title = f"{gpus} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    Console(markup=False, width=None if sys.stdout.isatty() else 160).print(table)
    return int(set(verdicts) != {"pass"})


if __name__ == "__main__":
    sys.exit(main())
