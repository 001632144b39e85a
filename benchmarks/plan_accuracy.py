"""How close `megazero plan` comes: to steps measured here, and to Megatron's published results.

python -m benchmarks.plan_accuracy              # calibrate, measure, compare; needs two idle cores
python -m benchmarks.plan_accuracy --megatron   # only arithmetic
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from benchmarks.jobs import Job, Megazero, Step
from benchmarks.workloads import WORKLOADS, Workload
from megazero.config.flag import spelled
from megazero.config.gpus import find_gpu
from megazero.planning.cluster import Cluster
from megazero.planning.request import read_request
from megazero.planning.search import Planner
from megazero.topology.topology import Topology
from megazero.training.machine import prepare_process

RANKS, WARM_UP = 2, 2
NO_SEQUENCE_PARALLEL = "--sequence-parallel=false"
LAYOUTS = {
    "M": {
        "DP2 ZeRO-1": "--dp 2 --zero-stage 1",
        "DP2 ZeRO-3": "--dp 2 --zero-stage 3",
        "TP2": f"--tp 2 {NO_SEQUENCE_PARALLEL}",
        "PP2 zero-bubble": "--pp 2 --pipeline-schedule zero-bubble",
    },
    "S": {"DP2 ZeRO-1": "--dp 2 --zero-stage 1"},
}
# Size: heads, hidden, layers, TP, PP, GPUs, batch, TFLOP/s a GPU. From Megatron-LM's README.
MEGATRON = {
    "1.7B": (16, 2048, 24, 1, 1, 48, 192, 408.8),
    "7.1B": (32, 4096, 30, 2, 1, 96, 192, 465.9),
    "16B": (48, 6144, 32, 4, 1, 192, 192, 489.1),
    "32B": (56, 7168, 48, 8, 1, 384, 192, 459.6),
    "70B": (64, 8192, 84, 8, 2, 768, 384, 419.7),
    "119B": (80, 10240, 92, 8, 4, 1536, 768, 420.5),
    "177B": (96, 12288, 96, 8, 6, 2304, 1152, 432.8),
    "314B": (128, 16384, 96, 8, 8, 3072, 1536, 474.4),
    "462B": (144, 18432, 112, 8, 16, 6144, 3072, 459.9),
}
MEGATRON_LENGTH, MEGATRON_VOCABULARY = 4096, 131072

Probe = tuple[Callable[[], object], Callable[[float], float]]  # Work; its seconds to a figure.


def probes(topology: Topology) -> dict[str, Probe]:
    """By the flag of `megazero plan` that takes the figure. None of them runs a model."""
    side, elements = 1024, 2**24
    left, right, product = (torch.randn(side, side) for _ in range(3))
    source, target, few = torch.ones(elements), torch.ones(elements), torch.zeros(16)
    whole, group = torch.zeros(elements // 4), topology.world
    small = torch.ones(8, 8, requires_grad=True)

    def tiny_operators() -> None:
        x = small
        for _ in range(50):
            x = F.gelu(F.layer_norm(x @ small, (8,)))
        x.sum().backward()

    return {
        "teraflops": (lambda: torch.mm(left, right, out=product), lambda s: 2 * side**3 / s / 1e12),
        "memory_speed": (lambda: target.add_(source), lambda s: 3 * source.nbytes / s / 1e9),
        "peer_speed": (
            lambda: group.start_all_gather(whole, whole.chunk(RANKS)[group.rank]).wait(),
            lambda s: whole.nbytes / RANKS / s / 1e9,
        ),
        "latency_us": (lambda: group.all_reduce(few), lambda s: s / 2 * 1e6),
        "overhead_us": (tiny_operators, lambda s: s / (2 * 3 * 50) * 1e6),
    }


@dataclass(frozen=True)
class Calibration:
    """A contender whose steps take the probes in turn, on all ranks at once, as training would."""

    repeats: int = 25

    def __call__(self, _: Workload) -> Step:
        topology = Topology()
        prepare_process(topology.device, deterministic=False)
        remaining = iter(probes(topology).values())

        def step(_: torch.Tensor) -> float:
            work, figure = next(remaining)
            times = []
            for _repeat in range(self.repeats):
                topology.world.barrier()
                started = time.perf_counter()
                work()
                times.append(time.perf_counter() - started)
            return figure(statistics.median(times)) / RANKS  # The job adds the ranks' up.

        return step


def calibrate() -> dict[str, float]:
    names = "teraflops", "memory_speed", "peer_speed", "latency_us", "overhead_us"
    with Job(Calibration(), WORKLOADS["S"], RANKS) as job:
        return {name: float(f"{job.step().loss:.3g}") for name in names}


def measure(workload: Workload, layouts: dict[str, str], steps: int) -> dict[str, float]:
    """Median seconds a step. The layouts take turns."""
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job(Megazero(f), workload, RANKS)) for f in layouts.values()]
        rounds = [[job.step().seconds for job in jobs] for _ in range(WARM_UP + steps)]
    medians = map(statistics.median, zip(*rounds[WARM_UP:], strict=True))
    return dict(zip(layouts, medians, strict=True))


def local_table(steps: int) -> str:
    figures = calibrate()
    links = {"network_speed": figures["peer_speed"], "host_speed": figures["memory_speed"]}
    cluster = Cluster(RANKS, memory_gib=8, cpu=True, **figures, **links)
    flags = " ".join(map(spelled, figures.items()))
    lines = [
        f"Calibration: `--cpu --gpus {RANKS} --memory-gib 8 {flags}`",
        "",
        "| Workload | Layout | Planned (s) | Measured (s) | Error |",
        "| --- | --- | --- | --- | --- |",
    ]
    choices = []
    for name, layouts in LAYOUTS.items():
        workload = WORKLOADS[name]
        measured, planned = measure(workload, layouts, steps), {}
        for layout, flags in layouts.items():
            request = read_request(f"{workload.flags()} {flags}".split(), RANKS)
            seconds = planned[layout] = Planner(request, cluster).best(1)[0].timing.seconds
            cells = (
                f"{seconds:.3f} | {measured[layout]:.3f} | {seconds / measured[layout] - 1:+.0%}"
            )
            lines.append(f"| {name} | {layout} | {cells} |")
        if len(layouts) > 1:
            first, times = min(planned, key=planned.__getitem__), sorted(measured.values())
            choices.append(
                f"Of {name}'s layouts the plan puts {first} first. Measured, it is number "
                f"{times.index(measured[first]) + 1} of {len(times)}, "
                f"{measured[first] / times[0] - 1:.0%} behind the fastest."
            )
    return "\n".join([*lines, "", *choices])


def megatron_table() -> str:
    lines = [
        "| Size | GPUs | TP x PP | The plan's choices | Published | Estimate | Difference |",
        "| --- | --- | --- | --- | --- | --- | --- |",
    ]
    for size, (heads, hidden, layers, tensor, pipeline, gpus, batch, published) in MEGATRON.items():
        flags = (
            f"--num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads} --bf16 "
            f"--seq-length {MEGATRON_LENGTH} --vocab-size {MEGATRON_VOCABULARY} "
            f"--global-batch-size {batch} --tp {tensor} --pp {pipeline} --zero-stage 1"
        )
        cluster = Cluster.of(find_gpu("h100-80gb"), gpus, "bfloat16")
        (best,) = Planner(read_request(flags.split(), gpus), cluster).best(1)
        # Megatron counted the half of attention that the causal mask hides, too.
        token = 6 * hidden * (layers * (12 * hidden + 2 * MEGATRON_LENGTH) + MEGATRON_VOCABULARY)
        estimate = token * MEGATRON_LENGTH * batch / best.timing.seconds / gpus / 1e12
        layout = best.layout
        choices = f"micro-batch {layout.micro_batch_size}"
        choices += f", {layout.schedule}" * (pipeline > 1) + f" {layout.chunks}" * (
            layout.chunks > 1
        )
        choices += ", recomputation" * (layout.recompute.granularity != "none")
        lines.append(
            f"| {size} | {gpus} | {tensor} x {pipeline} | {choices} | {published} | "
            f"{estimate:.0f} | {estimate / published - 1:+z.0%} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megatron", action="store_true", help="compare with Megatron's results")
    parser.add_argument("--steps", type=int, default=9, help="timed steps of each layout")
    arguments = parser.parse_args()
    print(megatron_table() if arguments.megatron else local_table(arguments.steps))
