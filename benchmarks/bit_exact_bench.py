"""What --bit-exact costs on two CPU ranks: `python -m benchmarks.bit_exact_bench`."""

import argparse
import sys
from dataclasses import replace

from benchmarks.compare import print_header, print_row
from benchmarks.jobs import Megazero, median_ratio, median_seconds, stepping, take_turns
from benchmarks.workloads import WORKLOADS
from megazero.diagnostics.dry_run import dry_run
from megazero.training.job import prepare_job

WORKLOAD = replace(WORKLOADS["M"], layers=2, seq=2048)
_TARGET = 1.1  # Where each rank runs one slice.
# The flags of both runs, and the slices of the bit-exact one.
LAYOUTS = {
    "TP2": ("--tp 2 --sequence-parallel", 2),
    "DP2, ZeRO-1": ("--dp 2 --zero-stage 1", 1),
    "DP2, ZeRO-3": ("--dp 2 --zero-stage 3", 1),
    "DP2, ZeRO-1, 4 slices": ("--dp 2 --zero-stage 1", 4),
}


def bytes_sent(flags: str) -> int:
    config = prepare_job(f"{WORKLOAD.flags()} {flags} --kernel-backend torch".split()).config
    return dry_run(config, 0).bytes_sent.total()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each job")
    parser.add_argument("--flags", default="", help="for both runs, such as --flags=--bf16")
    given, holds = parser.parse_args(), True
    pairs = ("Seconds per step", "Peak MiB per rank", "MB sent per rank and step")
    print_header("Layout", f"{pairs[0]}, with / without", "Cost in time", *pairs[1:])
    for name, (layout, slices) in LAYOUTS.items():
        plain = f"{layout} {given.flags}"
        both = f"{plain} --bit-exact --bit-exact-slices {slices}", plain
        runs = take_turns([stepping(Megazero(flags), WORKLOAD) for flags in both], given.steps)
        ratio = median_ratio(*runs)
        holds &= ratio < _TARGET or slices > 2
        print_row(
            name,
            " / ".join(f"{median_seconds(steps):.2f}" for steps in runs),
            f"{ratio - 1:+.1%}",
            " / ".join(f"{steps[-1].peak_bytes >> 20:,}" for steps in runs),
            " / ".join(f"{bytes_sent(flags) / 1e6:,.0f}" for flags in both),
        )
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
