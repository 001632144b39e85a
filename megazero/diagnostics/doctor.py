"""The checks of `megazero doctor`. Every rank runs them, and rank 0 reports."""

import os
import platform
import resource
import shutil
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import torch

from megazero import __version__
from megazero.config.environment import raise_open_files_limit, variables_in_effect
from megazero.config.model import ModelConfig
from megazero.distributed.group import Group
from megazero.distributed.rendezvous import leave
from megazero.distributed.topology import Topology
from megazero.errors import RunError, UsageError
from megazero.kernels.selection.choice import candidate_backends, choose_among
from megazero.kernels.selection.workload import Workload
from megazero.training.machine import turn_off_tf32

_PACKAGES = ("torch", "triton", "numpy", "safetensors", "sentencepiece", "tokenizers", "wandb")
_SLOW = 1.5  # Times the median.
_LITTLE_SHARED_MEMORY = 2**30  # Docker's default of 64 MiB makes NCCL fail.


def run_doctor(
    tensor: int, pipeline: int, context: int, expert: int, order: str, ignored: Sequence[str]
) -> None:
    """Raises if anything would spoil a run. `ignored` are the notices about unset variables."""
    turn_off_tf32()
    shortfall = raise_open_files_limit(int(os.environ.get("WORLD_SIZE", 1)))
    topology = Topology(tensor, pipeline, context=context, expert=expert, order=order)
    world, device, problems = topology.world, topology.device, []

    def log(topic: str, text: str) -> None:
        if world.rank == 0:
            print(f"{topic:<18}{text}", flush=True)

    def gather_and_log(topic: str, text: str) -> list[str]:
        """Collective. Logs and returns each distinct answer once."""
        holders = defaultdict(list)
        for rank, theirs in enumerate(world.all_gather_object(text)):
            holders[theirs].append(rank)
        for theirs, ranks in holders.items():
            who = f"  [{len(ranks)} ranks, from rank {ranks[0]}]" if len(holders) > 1 else ""
            log(topic, theirs + who)
        return list(holders)

    if len(gather_and_log("versions", _versions())) > 1:
        problems.append("the ranks have different versions")
    gather_and_log("device", _device(device))
    gather_and_log("environment", "; ".join([variables_in_effect() or "nothing set", *ignored]))
    gather_and_log("compile caches", _caches())
    gather_and_log(
        "open files", shortfall or f"up to {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}"
    )
    problems += dict.fromkeys(filter(None, world.all_gather_object(shortfall)))
    if any(
        "too little" in answer for answer in gather_and_log("shared memory", _shared_memory(device))
    ):
        problems.append("/dev/shm is too small for NCCL; give a container --shm-size or --ipc=host")
    with topology.watchdog.busy("trying the kernels"):
        for backend, verdict, failed in _kernels(device, world):
            log(f"{backend} kernels", verdict)
            if failed:
                problems.append(f"the {backend} kernels fail")

    speeds = {"matrix products": (_matmul_speed(device, world), "TFLOP/s")}
    for axis, group in topology.axes.items():
        if group.size > 1:
            speeds[f"{axis} groups"] = _bus_bandwidth(group, device), "GB/s of all-reduce"
    if expert > 1:
        speeds["expert groups"] = _all_to_all_speed(topology.expert, device), "GB/s of all-to-all"
    for topic, (speed, unit) in speeds.items():
        everyone = world.all_gather_object(speed)
        median, slowest = statistics.median(everyone), min(everyone)
        worst = f", at worst {slowest:.3g}" if world.size > 1 else ""
        log(topic, f"{median:.3g} {unit}{worst}")
        if slow := [rank for rank, own in enumerate(everyone) if own * _SLOW < median]:
            who = ", ".join(map(topology.grid.describe, slow[:8]))
            more = ", ..." if len(slow) > 8 else ""
            problems.append(f"slow {topic}: {who}{more}")
    if problems:
        raise RunError("; ".join(problems))
    log("verdict", "nothing wrong")
    leave()


def _versions() -> str:
    found = [f"megazero {__version__}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)


def _device(device: torch.device) -> str:
    if device.type != "cuda":
        cpu = f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
        why = (
            "no GPU is visible"
            if torch.backends.cuda.is_built()
            else "torch was built without CUDA"
        )
        return f"{cpu} with gloo: {why}"
    card, nccl = torch.cuda.get_device_properties(device), torch.cuda.nccl.version()
    return (
        f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 2**30:.0f} GiB, with "
        f"CUDA {torch.version.cuda or torch.version.hip} and NCCL {'.'.join(map(str, nccl))}"
    )


def _caches() -> str:
    names = ("TRITON_CACHE_DIR", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR")
    found = " ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
    return found.replace(f"/{socket.gethostname()}/", "/HOST/") or "the libraries' own"


def _shared_memory(device: torch.device) -> str:
    if not Path("/dev/shm").is_dir():
        return "no /dev/shm"
    size = shutil.disk_usage("/dev/shm").total
    needed = device.type == "cuda" and torch.cuda.device_count() > 1
    warning = ": too little" if needed and size < _LITTLE_SHARED_MEMORY else ""
    return f"{size / 2**30:.2f} GiB{warning}"


def _kernels(device: torch.device, world: Group) -> Iterator[tuple[str, str, bool]]:
    """Each backend, how it did on a small GPT-2 and a small Llama, and whether that is a fault."""
    gpt = ModelConfig(
        num_layers=1,
        hidden_size=64,
        ffn_hidden_size=128,
        num_heads=2,
        num_kv_heads=2,
        head_size=32,
        max_positions=32,
        vocab_size=101,
    )
    llama = replace(gpt, num_kv_heads=1, positions="rope", norm="rmsnorm", activation="swiglu")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    workloads = [Workload(model, dtype, 1, 32, 1, model is llama) for model in (gpt, llama)]
    for name in ("torch", "triton", "apex"):
        loaders = candidate_backends(name, workloads[0], False)
        try:
            for workload in workloads:
                choose_among(
                    loaders,
                    workload,
                    device,
                    required=name,
                    deterministic=False,
                    group=world,
                    previous={},
                )
        except UsageError as error:
            absent, _, why = str(error).partition("cannot be loaded: ")
            yield name, f"not available: {why}" if why else f"FAIL: {absent}", not why
        else:
            interpreted = name == "triton" and device.type == "cpu"
            yield name, "pass (interpreted)" if interpreted else "pass", False


def _fastest(work: Callable[[], object], device: torch.device, group: Group) -> float:
    """Seconds. The best of several, as noise only ever adds time."""
    times = []
    for _ in range(8):
        group.barrier()
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def _matmul_speed(device: torch.device, world: Group) -> float:
    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (384, torch.float32)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 / _fastest(lambda: matrix @ matrix, device, world) / 1e12


def _all_to_all_speed(group: Group, device: torch.device) -> float:
    """GB/s sent per rank."""
    elements = (2**26 if device.type == "cuda" else 2**20) // group.size
    buffer = torch.zeros((group.size, elements), device=device)
    return buffer[1:].nbytes / _fastest(lambda: group.all_to_all(buffer), device, group) / 1e9


def _bus_bandwidth(group: Group, device: torch.device) -> float:
    """GB/s sent per rank, as nccl-tests counts its busbw."""
    buffer = torch.zeros(2**26 if device.type == "cuda" else 2**20, device=device)
    sent = 2 * (group.size - 1) / group.size * buffer.nbytes
    return sent / _fastest(lambda: group.all_reduce(buffer), device, group) / 1e9
