"""Chooses in how many rounds tensor-parallel collectives run beside their matmuls.

More rounds hide more communication, but cost smaller matmuls and more of the host's time. So a
run on GPUs times one real block in each way.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from megazero.config.experts import ExpertConfig
from megazero.config.fp8 import fp8_problems
from megazero.config.run import RunConfig
from megazero.context_parallel.context import ContextParallel
from megazero.distributed.topology import Topology
from megazero.kernels.interface import Kernels
from megazero.kernels.selection.choice import Choice
from megazero.models.assembly import make_layer
from megazero.models.context import ForwardContext
from megazero.models.decoder import build_context
from megazero.models.spec import DECODER
from megazero.pipeline.batch import MicroBatch
from megazero.sharding.parameter import take_gradients

OPERATION = "tp_overlap"  # Its name among the kernels, in the summary and in checkpoints.
_REPEATS, _CALLS = 3, 4


def candidates(config: RunConfig, topology: Topology) -> list[int]:
    if config.precision.bit_exact:  # The cuts would follow the rank and the schedule.
        return [0]
    gloo_on_gpus = topology.device.type == "cuda" and config.runtime.distributed_backend == "gloo"
    if gloo_on_gpus and config.layout.sequence_parallel:  # It cannot send a GPU's tensor.
        return [0]
    return config.layout.overlap_rounds


def default_rounds(config: RunConfig, topology: Topology) -> int:
    return candidates(config, topology)[0]


def choose_rounds(
    config: RunConfig, topology: Topology, choice: Choice, previous: Mapping[str, str]
) -> tuple[int, Choice]:
    """Collective. Returns the rounds, and `choice` with their name if a clock chose them."""
    options = candidates(config, topology)
    if topology.device.type != "cuda" or options == [0]:
        return options[0], choice
    # The cuts decide the rounding, so a resumed run keeps them, and a deterministic one has no
    # clock choose. A single option is still run: NCCL takes memory at a pair's first message.
    kept = [rounds for rounds in options if _name(rounds) == previous.get(OPERATION)]
    options = kept or (options[:1] if config.runtime.deterministic else options)
    steps = (_block_step(config, topology, choice.kernels, rounds) for rounds in options)
    seconds = [_seconds(step, topology) for step in steps]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(topology.device)  # The trials are no part of the run.
    rounds = fastest(options, topology.world.all_gather_object(seconds))
    name, notices = _name(rounds), choice.notices
    if (old := previous.get(OPERATION, name)) != name:
        notices += (f"{OPERATION}: {name} replaces the checkpoint's {old}, so rounding differs",)
    return rounds, replace(choice, names=choice.names | {OPERATION: name}, notices=notices)


def fastest(options: list[int], seconds_by_rank: list[list[float]]) -> int:
    """A step goes at the pace of its slowest rank."""
    slowest = [max(times) for times in zip(*seconds_by_rank, strict=True)]
    return options[slowest.index(min(slowest))]


def _name(rounds: int) -> str:
    return {0: "uncut", 1: "1 round"}.get(rounds, f"{rounds} rounds")


def _block_step(
    config: RunConfig, topology: Topology, kernels: Kernels, rounds: int
) -> Callable[[], None]:
    """A built-in dense block's forward and backward, on scratch weights."""
    build, device = build_context(config, topology, kernels, rounds), topology.device
    dense = config.model.without(ExpertConfig)
    plain = replace(
        build, config=dense, recompute_attention=False, context_parallel=ContextParallel()
    )
    if build.fp8:  # Only the widths that the model has were checked.
        fits = not any(fp8_problems(build.fp8, dense, config.layout, config.data.seq_length))
        plain = replace(plain, fp8=replace(build.fp8, spared_first=0) if fits else None)
    (block, _), layout = make_layer(DECODER, plain, 0, seed=0), config.layout
    dtype, shape = build.dtype, (layout.micro_batch_size, layout.own_length(config.data.seq_length))
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        """Not zeros: they draw less power, and so the matmuls would run at a higher clock."""
        return torch.empty(shape, dtype=dtype, device=device).normal_(0, 0.02, generator=generator)

    for sharded in block.sharded_params:
        sharded.bind(noise(*sharded.param.shape))
        sharded.main_grad = torch.empty_like(sharded.param, dtype=torch.float32)
    x = noise(math.prod(shape) // build.parallel.token_slices, config.model.hidden_size)
    zeros = torch.zeros(shape, dtype=torch.int32, device=device)
    starts = zeros if config.data.reset_attention_mask else None
    context = ForwardContext(
        MicroBatch(zeros, zeros, zeros, zeros, zeros, starts), True, build.parallel
    )

    def step() -> None:
        block.forward(x.detach().requires_grad_(), context).backward(x)
        take_gradients(block.sharded_params)

    return step


def _seconds(step: Callable[[], None], topology: Topology) -> float:
    """By the host's clock, since its time is part of what cutting costs."""
    step()  # Compiles and connects.
    times = []
    for _ in range(_REPEATS):
        topology.tensor.barrier()
        start = time.perf_counter()
        for _ in range(_CALLS):
            step()
        torch.cuda.synchronize(topology.device)
        times.append(time.perf_counter() - start)
    return min(times)
