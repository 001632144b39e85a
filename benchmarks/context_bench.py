"""One long sequence on one rank, on two, and under Ulysses: `python -m benchmarks.context_bench`.

Every rank has one CPU thread, and the jobs take turns, a step each. The peer is DeepSpeed's
Ulysses around plain PyTorch, and needs `pip install deepspeed`.
"""

import argparse
import importlib.util
import sys

from benchmarks import peers
from benchmarks.compare import print_header, print_row
from benchmarks.jobs import Megazero, median_ratio, median_seconds, stepping, take_turns
from benchmarks.workloads import Workload

_SPEED_TARGET = 1.7


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each job")
    flags = parser.parse_args()
    workload = Workload(4, 256, 4, flags.length, 8192, 1, 1)
    contenders = {
        "One rank": Megazero("", onednn=False),
        "CP2, all-gather": Megazero("--cp 2 --zero-stage 1", onednn=False),
        "CP2, all-to-all": Megazero("--cp 2 --zero-stage 1 --cp-comm-type a2a", onednn=False),
    }
    jobs = [stepping(contender, workload) for contender in contenders.values()]
    names = list(contenders)
    if importlib.util.find_spec("deepspeed"):
        jobs.append(stepping(peers.deepspeed_ulysses, workload))
        names.append("DeepSpeed's Ulysses")
    alone, *shared = results = take_turns(jobs, flags.steps, [1] + [2] * (len(jobs) - 1))
    print_header("Layout", "Seconds per step", "Speed-up", "Peak MiB per rank")
    for name, steps in zip(names, results, strict=True):
        if any(abs(x.loss / y.loss - 1) > 1e-5 for x, y in zip(steps, alone, strict=True)):
            raise SystemExit(f"{name}: unequal work, losses {steps[-1].loss} and {alone[-1].loss}")
        speed, peak = median_ratio(alone, steps), steps[-1].peak_bytes >> 20
        print_row(name, f"{median_seconds(steps):.2f}", f"{speed:.2f}x", f"{peak:,}")
    speeds = [median_ratio(alone, steps) for steps in shared]
    return 0 if min(speeds[:2]) >= max([_SPEED_TARGET, *speeds[2:]]) else 1


if __name__ == "__main__":
    sys.exit(main())
