"""`--dry-run`: one step of one rank of any world, through the real trainer, without values."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from importlib.util import find_spec

from megazero.config.run import RunConfig, RuntimeConfig
from megazero.config.units import in_units
from megazero.data.custom import CustomSamples, CustomSources
from megazero.data.loader import load_step, own_places
from megazero.data.samples import Samples
from megazero.diagnostics.meta_gpu import MetaGpu
from megazero.distributed.comm_stats import Operation
from megazero.distributed.fake import FakeTopology
from megazero.kernels.interface import Kernels
from megazero.kernels.selection.backends import torch_kernels, triton_kernels
from megazero.kernels.selection.choice import Choice
from megazero.log import prefixed
from megazero.pipeline.batch import MicroBatch
from megazero.training.data_loaders import open_data
from megazero.training.job import Job
from megazero.training.trainer import Trainer

EVEN_LOAD = "experts are priced at an even load; a busier rank needs more time and memory"


@dataclass(frozen=True)
class DryRun:
    rank: str  # With its place in the grid.
    kernels: str
    set_up_seconds: float
    micro_batches: int
    state_bytes: int  # Held between steps.
    peak_bytes: int
    offloaded_bytes: int
    operations: list[Operation]  # The step's, in order.
    bytes_sent: Counter[str]  # By group.


def blank_step(config: RunConfig, context_rank: int = 0) -> list[MicroBatch]:
    """A rank's micro-batches of a step at the final batch size, with no samples in them."""
    samples: Samples | CustomSamples = []
    if config.data.custom:  # Its fields have shapes of their own.
        sources = open_data(config, None)
        assert isinstance(sources, CustomSources) and sources.train is not None
        samples = CustomSamples(sources.train, 0)
    return load_step(
        samples,
        config.data,
        first=0,
        count=config.training.batch.final_size,
        data_rank=0,
        data_size=config.layout.data,
        micro_batch_size=config.layout.micro_batch_size,
        seed=0,
        eod=None,
        pad=True,
        places=own_places(config.layout, context_rank, config.data.seq_length),
    )


def dry_run_kernels(fused: bool) -> Kernels:
    plain = torch_kernels()
    if not fused:
        return plain
    # Triton's optimizer needs a real device, and PyTorch's holds no more than it does.
    return replace(triton_kernels(), sum_squares=plain.sum_squares, adamw=plain.adamw)


def dry_run(config: RunConfig, rank: int) -> DryRun:
    """A step, with all that earlier steps would have left in memory."""
    started = time.perf_counter()
    topology = FakeTopology(config.layout, rank)
    fused = config.runtime.kernel_backend != "torch" and find_spec("triton") is not None
    kernels = dry_run_kernels(fused)
    samples = blank_step(config, topology.context.rank)
    with MetaGpu() as gpu:
        eager = replace(config, runtime=RuntimeConfig())
        trainer = Trainer(eager, topology, kernel_choice=Choice(kernels, {}, ()))
        state = trainer.engine.state
        state.fill(lambda part: None)
        for unit in (unit for unit in state.units if unit.trainable):
            trainer.optimizer.add_state(unit)
            unit.gradients.clear()  # The first use allocates them.
        state_bytes, seconds = gpu.current, time.perf_counter() - started
        topology.comm_stats.recent.clear()
        topology.comm_stats.bytes_sent.clear()
        trainer.step([batch.to(topology.device) for batch in samples])
    return DryRun(
        rank=topology.grid.describe(rank),
        kernels="Triton's" if fused else "PyTorch's",
        set_up_seconds=seconds,
        micro_batches=len(samples),
        state_bytes=state_bytes,
        peak_bytes=gpu.peak,
        offloaded_bytes=gpu.offloaded,
        operations=list(topology.comm_stats.recent),
        bytes_sent=topology.comm_stats.bytes_sent,
    )


def report_dry_run(job: Job, rank: int) -> None:
    config, notices = job.config, job.notices
    if config.runtime.compile:
        notices += ("a dry run does not compile: compiled blocks may hold less than it counts",)
    for notice in (*notices, *[EVEN_LOAD] * bool(config.model.num_experts)):
        print(prefixed(notice), flush=True)
    run = dry_run(config, rank)
    offloaded = f", and {in_units(run.offloaded_bytes)} offloaded" if run.offloaded_bytes else ""
    print(
        f"dry run of {run.rank} of {config.layout.world_size}: {run.micro_batches} micro-batches, "
        f"{run.kernels} kernels, set up in {run.set_up_seconds:.1f} s\n"
        f"peak memory: {in_units(run.peak_bytes)}, of which {in_units(run.state_bytes)} are "
        f"weights, gradients and optimizer state{offloaded}\n"
        f"collectives: {len(run.operations):,}, sending {in_units(run.bytes_sent.total())}"
    )
    counts = Counter(run.operations)
    for group, sent in run.bytes_sent.items():
        print(f"  {group} group, sending {in_units(sent)}")
        for operation, count in counts.items():
            if operation.group == group:
                peer = "" if operation.peer is None else f", peer {operation.peer}"
                what = f"{operation.elements:,} {operation.dtype.removeprefix('torch.')}"
                print(f"  {count:>8,} x {operation.kind} of {what}{peer}")
