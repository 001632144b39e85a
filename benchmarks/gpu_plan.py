"""The parts of `make gpu-check`, for a machine with any number of GPUs."""

import math
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import GPT_1_3B

ROOT = Path(__file__).parents[1]
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
_PYTEST = "pytest -q -p no:cacheprovider --tb=line --disable-warnings"
_MOST_VERIFIED = 8  # Unless torchrun starts it, `verify` shrinks a layout to this many ranks.


@dataclass(frozen=True)
class Part:
    name: str
    command: str  # What follows `python -m`.
    seconds: float
    # Tests spend their time compiling, on one core each. A benchmark has the cards to itself.
    test_processes: int | None = None
    last_lines: int = 0  # If it passes, only these are shown; 0 shows all.

    @property
    def commands(self) -> list[str]:
        if (count := self.test_processes) is None:
            return [self.command]
        return [f"{self.command} -p tests.kernels.share --share {i}/{count}" for i in range(count)]


class Layout(NamedTuple):
    tensor: int = 1
    pipeline: int = 1
    data: int = 1

    def __str__(self) -> str:
        return f"TP{self.tensor} x PP{self.pipeline} x DP{self.data}"

    def flags(self) -> str:
        sizes = f"--tp {self.tensor} --pp {self.pipeline} --dp {self.data}"
        return f"{sizes} --sequence-parallel" if self.tensor > 1 else sizes


def layouts(gpus: int) -> list[Layout]:
    """Each on all the GPUs. The first has as many axes as fit, and the others have the rest."""
    tensor, pipeline = math.gcd(gpus, 2), 1 if gpus % 4 else 2
    first = Layout(tensor, pipeline, gpus // (tensor * pipeline))
    unused = [axis for axis in ("pipeline", "data") if getattr(first, axis) == 1 < gpus]
    return [first, *(Layout(**{axis: gpus}) for axis in unused)]


def files_with_gpu_tests(root: Path = ROOT) -> list[str]:
    """By their text: collecting all tests would need all their oracles to be installed."""
    files = (path for path in root.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text())
    return sorted(str(path.relative_to(root)) for path in files)


def plan(gpus: int) -> list[Part]:
    parts = [
        Part(
            "kernels' values",
            f"{_PYTEST} tests/kernels -m not(gpu) --ignore tests/kernels/test_target_chips.py "
            "--ignore tests/kernels/test_benchmark.py",
            seconds=130,
            test_processes=min(_CORES, 13),
        ),
        Part(
            "training, offload and overlap",
            f"{_PYTEST} tests/training/test_on_device.py",
            seconds=80,
            test_processes=min(-(-_CORES // 2), 4),
        ),
        Part(  # In one process, as some fill much of a card and others use all cards.
            "tests that need a GPU: the engine, a checkpoint, a stall, 2^31 elements",
            f"{_PYTEST} -m gpu {' '.join(files_with_gpu_tests())}",
            seconds=110,
            test_processes=1,
        ),
        *map(_verified, layouts(min(gpus, _MOST_VERIFIED))),
        Part("--bit-exact, replayed on one", "benchmarks.bit_exact_check", 90, last_lines=1),
        Part("kernels beside PyTorch's", "benchmarks.kernel_bench", seconds=90),
        Part("GPT 1.3B, bf16", "benchmarks.step_bench", seconds=120),
        Part("Llama 3 8B's blocks in FP8", "benchmarks.fp8_bench", seconds=60),
    ]
    if (tensor := math.gcd(gpus, GPT_1_3B.heads)) > 1:
        parts.append(_timed(Layout(tensor, data=gpus // tensor)))
    if gpus > 1:
        parts.append(_timed(Layout(pipeline=gpus)))
    return parts


def _verified(layout: Layout) -> Part:
    model = f"--num-layers {layout.pipeline} --hidden-size 64 --num-attention-heads 4"
    command = f"megazero verify {model} --bf16 --zero-stage 3 {layout.flags()}"
    return Part(f"verify, {layout}", command, seconds=60, last_lines=1)


def _timed(layout: Layout) -> Part:
    """The real command. Its last line has the mean of steps 5 to 8, and where their time went."""
    batch = 4 * math.prod(layout) * GPT_1_3B.micro_batch  # Four micro-batches a pipeline stage.
    command = (
        f"megazero pretrain {replace(GPT_1_3B, global_batch=batch).flags()} {layout.flags()} "
        "--bf16 --zero-stage 1 --train-iters 8 --log-interval 4 --log-throughput --eval-iters 0"
    )
    return Part(f"GPT 1.3B, bf16, {layout}", command, seconds=90, last_lines=1)
