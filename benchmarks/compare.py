"""megazero beside its peers, on two CPU ranks of one thread each: `python -m benchmarks.compare`.

The two jobs of a row take turns, a step each, and the ratio is the median over those pairs.
DeepSpeed's rows need `pip install deepspeed`.
"""

import argparse
import importlib.util
import sys
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import peers
from benchmarks.jobs import (
    Contender,
    Megazero,
    Step,
    median_ratio,
    median_seconds,
    stepping,
    take_turns,
)
from benchmarks.workloads import WORKLOADS, Workload
from megazero.kernels import matmul

_MEMORY_TARGET = 0.6


@dataclass(frozen=True)
class Race:
    workload: str
    layout: str
    flags: str
    peer_name: str
    peer: Contender
    target: float | None


_ZERO1, _ZERO3 = "--zero-stage 1", "--zero-stage 3"
_TENSOR = "--tensor-model-parallel-size 2"
_PIPELINE = "--pipeline-model-parallel-size 2 --pipeline-schedule zero-bubble"
RACES = {
    "compiled": Race(
        "S",
        "DP2, ZeRO-1, compiled",
        f"{_ZERO1} --compile",
        "DDP, compiled",
        peers.compiled_ddp,
        1.2,
    ),
    "zero1": Race(
        "M", "DP2, ZeRO-1", _ZERO1, "DDP + ZeroRedundancyOptimizer", peers.sharded_ddp, 1.3
    ),
    "deepspeed": Race("M", "DP2, ZeRO-3", _ZERO3, "DeepSpeed ZeRO-3", peers.deepspeed_zero, 1.6),
    "fsdp2": Race("M", "DP2, ZeRO-3", _ZERO3, "FSDP2", peers.fsdp2, None),
    "tensor": Race("M", "TP2", _TENSOR, "DTensor", peers.dtensor, 1.5),
    "pipeline": Race(
        "M", "PP2, zero-bubble", _PIPELINE, "torch pipelining, 1F1B", peers.torch_pipelining, 1.2
    ),
}


def products_alone(workload: Workload) -> Step:
    """A rank's half of the step's products with weights, and nothing else: the limit."""
    dist.init_process_group("gloo")
    tokens, width = workload.micro_batch * workload.seq, workload.hidden
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes = [*block * workload.layers, (workload.vocab, width)]
    weights = [(torch.randn(shape), torch.zeros(shape)) for shape in shapes]
    ends = {size: torch.randn(2, tokens, size) for shape in shapes for size in shape}

    def step(batch: Tensor) -> float:
        for _ in range(len(batch) // workload.micro_batch // dist.get_world_size()):
            for weight, grad in weights:
                (dy, y), (x, dx) = (ends[size] for size in weight.shape)
                torch.mm(x, weight.T, out=y)
                torch.mm(dy, weight, out=dx)
                grad.addmm_(dy.T, x)
        return 0.0

    return step


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def race(names: list[str], steps: int) -> bool:
    """Print the table, and say whether every target holds."""
    print_header(
        *("Work", "megazero", "s per step", "Peer", "s per step", "Ratio", "Target"),
        *("Ratio on the peer's BLAS", "Of that BLAS's limit"),
    )
    holds, memory = True, []
    for name in names:
        row = RACES[name]
        workload = WORKLOADS[row.workload]
        contenders = [row.peer, products_alone, Megazero(row.flags)]
        if matmul._mkl_lags():  # Elsewhere megazero calls the peers' BLAS anyway.
            contenders.append(Megazero(row.flags, False))
        theirs, limit, *both = take_turns([stepping(c, workload) for c in contenders], steps)
        ours, alike = both[0], both[-1]
        for last in (ours[-1], alike[-1]):
            if abs(last.loss / theirs[-1].loss - 1) > 1e-5:
                raise SystemExit(f"{name}: unequal work, losses {last.loss} and {theirs[-1].loss}")
        ratio = median_ratio(theirs, ours)
        holds &= ratio >= (row.target or 0)
        print_row(
            *(row.workload, row.layout, f"{median_seconds(ours):.2f}", row.peer_name),
            *(
                f"{median_seconds(theirs):.2f}",
                f"{ratio:.2f}x",
                f"{row.target}x" if row.target else "",
            ),
            *(f"{median_ratio(theirs, alike):.2f}x", f"{median_ratio(limit, alike):.0%}"),
        )
        if row.flags == _ZERO3:
            memory.append((theirs[-1].peak_bytes, ours[-1].peak_bytes, row.peer_name))
    if memory:
        peer, own, name = min(memory)
        holds &= own / peer <= _MEMORY_TARGET
        sizes = f"{own / 2**20:.0f} MiB", name, f"{peer / 2**20:.0f} MiB", f"{own / peer:.2f}x"
        print_row("M", "ZeRO-3, peak memory a rank", *sizes, f"at most {_MEMORY_TARGET}x", "", "")
    return holds


def growth(steps: int) -> None:
    """Time and memory under ZeRO-3, as the model and the sequence grow tenfold."""
    base = WORKLOADS["M"]
    cases = {
        "M": base,
        "10x the parameters": replace(base, layers=17, hidden=1536, heads=24),
        "10x the sequence": replace(base, seq=10 * base.seq),
    }
    print_header("Work", "Parameters", "Sequence", "s per step", "Peak MiB per rank")
    for name, work in cases.items():
        (taken,) = take_turns([stepping(Megazero(_ZERO3), work)], steps)
        size = (12 * work.layers * work.hidden + work.vocab + work.seq) * work.hidden
        peak = taken[-1].peak_bytes // 2**20
        print_row(name, f"{size / 1e6:.0f}M", work.seq, f"{median_seconds(taken):.2f}", peak)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--steps", type=int, default=9, help="timed steps of each job")
    parser.add_argument("--growth", action="store_true", help="print the growth table instead")
    flags = parser.parse_args()
    if flags.growth:
        growth(flags.steps)
        return 0
    if "deepspeed" in flags.only and not importlib.util.find_spec("deepspeed"):
        print("DeepSpeed is not installed, so its row is left out.", file=sys.stderr)
        flags.only.remove("deepspeed")
    return 0 if race(flags.only, flags.steps) else 1


if __name__ == "__main__":
    sys.exit(main())
