"""What Muon adds to a step, on two CPU ranks that take turns: `python -m benchmarks.muon_bench`."""

from benchmarks.compare import print_header, print_row
from benchmarks.jobs import Megazero, median_seconds, stepping, take_turns
from benchmarks.workloads import WORKLOADS

OPTIMIZERS = {
    "AdamW": "",
    "Muon": "--optimizer muon",
    "Muon in fp32": "--optimizer muon --muon-fp32",
}


def main() -> None:
    print_header("Workload", *(f"Seconds per step, {name}" for name in OPTIMIZERS))
    for name, workload in WORKLOADS.items():
        contenders = (Megazero(f"--zero-stage 1 --bf16 {flags}") for flags in OPTIMIZERS.values())
        results = take_turns([stepping(each, workload) for each in contenders], steps=5)
        print_row(name, *(f"{median_seconds(steps):.2f}" for steps in results))


if __name__ == "__main__":
    main()
