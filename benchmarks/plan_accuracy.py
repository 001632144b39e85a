"""How close `megazero plan` comes: to steps measured here, and to Megatron's published results.

python -m benchmarks.plan_accuracy              # calibrate, measure, compare; needs two idle cores
python -m benchmarks.plan_accuracy --megatron   # only arithmetic
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch
import torch.nn.functional as F

from benchmarks.jobs import Job, Megazero, Step, stepping
from benchmarks.workloads import WORKLOADS, Workload
from megazero.config.flag import spelled
from megazero.config.gpus import find_gpu
from megazero.distributed.topology import Topology
from megazero.kernels.matmul import matmul
from megazero.planning.cluster import Cluster
from megazero.planning.request import read_request
from megazero.planning.search import Planner
from megazero.training.machine import prepare_process

RANKS, WARM_UP = 2, 2
LAYOUTS = {
    ("M", "DP2 ZeRO-1"): "--dp 2 --zero-stage 1",
    ("M", "DP2 ZeRO-3"): "--dp 2 --zero-stage 3",
    ("M", "TP2"): "--tp 2 --sequence-parallel=false",
    ("M", "PP2 zero-bubble"): "--pp 2 --pipeline-schedule zero-bubble",
    ("S", "DP2 ZeRO-1"): "--dp 2 --zero-stage 1",
}
# Size: heads, hidden, layers, TP, PP, GPUs, batch, TFLOP/s per GPU. From Megatron-LM's README.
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

FIGURES = "teraflops", "memory_speed", "peer_speed", "latency_us", "overhead_us"
REPEATS = 12


def calibration(_: Workload) -> Step:
    """A contender whose steps measure the figures in turn. None of them runs a model.

    As in training, all ranks work at once, and each probe follows a product: caches are cold,
    and the ranks slightly out of step.
    """
    topology = Topology()
    prepare_process(topology.device, deterministic=False)
    group, tokens, side = topology.world, 256, 1024
    x, weight, small = torch.randn(tokens, side), torch.randn(side, side), torch.ones(8, 8)
    source, target = torch.ones(2**25), torch.ones(2**25)
    whole, few = torch.zeros(2**22), torch.zeros(16)

    def products() -> None:
        matmul(x, weight.T), matmul(x, weight), matmul(x.T, x)

    def tiny_operators() -> None:
        y = small.detach().requires_grad_()
        for _ in range(2):
            y = F.gelu(F.layer_norm(y @ small, (8,)))
        y.sum().backward()

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(REPEATS):
            matmul(x, weight)
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        return statistics.fmean(times)

    def gather() -> None:
        group.start_all_gather(whole, whole.chunk(RANKS)[group.rank]).wait()

    def figures() -> Iterator[float]:
        while True:
            yield 3 * 2 * tokens * side**2 / seconds(products) / 1e12
            yield 3 * source.nbytes / seconds(lambda: target.add_(source)) / 1e9
            yield whole.nbytes / RANKS / seconds(gather) / 1e9
            yield seconds(lambda: group.all_reduce(few)) / 2 * 1e6  # Two messages.
            yield seconds(tiny_operators) / 14 * 1e6  # Seven operators, forward and backward.

    measured = figures()
    return lambda _: next(measured) / RANKS  # As a loss, which the job adds up over the ranks.


def measure(steps: int) -> tuple[dict[str, float], dict[tuple[str, str], float]]:
    """The machine's figures, and each layout's seconds per step: medians, taken in turns."""
    with ExitStack() as stack:
        probes = stack.enter_context(Job(stepping(calibration, WORKLOADS["S"]), RANKS))
        jobs = [
            stack.enter_context(Job(stepping(Megazero(flags), WORKLOADS[workload]), RANKS))
            for (workload, _), flags in LAYOUTS.items()
        ]
        rounds = [
            [probes.step().loss for _ in FIGURES] + [job.step().seconds for job in jobs]
            for _ in range(WARM_UP + steps)
        ]
    medians = iter([statistics.median(each) for each in zip(*rounds[WARM_UP:], strict=True)])
    figures = {name: float(f"{next(medians):.3g}") for name in FIGURES}
    return figures, dict(zip(LAYOUTS, medians, strict=True))


def local_table(steps: int) -> str:
    figures, measured = measure(steps)
    links = {"network_speed": figures["peer_speed"], "host_speed": figures["memory_speed"]}
    cluster = Cluster(RANKS, memory_gib=8, cpu=True, **figures, **links)
    given = " ".join(map(spelled, figures.items()))
    lines = [
        f"Calibration: `--cpu --gpus {RANKS} --memory-gib 8 {given}`",
        "",
        "| Workload | Layout | Planned (s) | Measured (s) | Error |",
        "| --- | --- | --- | --- | --- |",
    ]
    planned = {}
    for row, flags in LAYOUTS.items():
        request = read_request(f"{WORKLOADS[row[0]].flags()} {flags}".split(), RANKS)
        planned[row] = Planner(request, cluster).best(1)[0].timing.seconds
        error = planned[row] / measured[row] - 1
        cells = *row, f"{planned[row]:.3f}", f"{measured[row]:.3f}", f"{error:+z.0%}"
        lines.append(f"| {' | '.join(cells)} |")
    rivals = sorted((row for row in LAYOUTS if row[0] == "M"), key=measured.__getitem__)
    first = min(rivals, key=planned.__getitem__)
    verdict = (
        f"Of M's layouts the plan puts {first[1]} first. Measured, it is number "
        f"{rivals.index(first) + 1} of {len(rivals)}, "
        f"{measured[first] / measured[rivals[0]] - 1:.0%} behind the fastest."
    )
    return "\n".join([*lines, "", verdict])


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
        if pipeline > 1:
            choices += f", {layout.schedule} {layout.chunks if layout.chunks > 1 else ''}".rstrip()
        if layout.recompute.granularity != "none":
            choices += ", recomputation"
        lines.append(
            f"| {size} | {gpus} | {tensor} x {pipeline} | {choices} | {published} | "
            f"{estimate:.0f} | {estimate / published - 1:+z.0%} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megatron", action="store_true", help="compare with Megatron's results")
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each layout")
    arguments = parser.parse_args()
    print(megatron_table() if arguments.megatron else local_table(arguments.steps))
