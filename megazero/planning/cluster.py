"""The machines that a run is planned for."""

import math
from dataclasses import dataclass, replace

from megazero.config.gpus import Gpu

# What a GPU sustains, as shares of its data sheet. They are assumptions: see docs/planning.md.
MATMUL_EFFICIENCY = 0.665
TRANSFER_EFFICIENCY = 0.8
# Without tensor cores, as on an A100 or an H100.
FP32_RATE = 1 / 16
# The rest goes to the CUDA context, NCCL's buffers and the allocator's gaps.
USABLE_MEMORY = 0.9


@dataclass(frozen=True)
class Link:
    """What joins a group's ranks. Sizes are the bytes of the whole tensor, and results seconds."""

    ranks: int
    bytes_per_second: float
    latency: float

    def sent(self, size: float) -> float:
        """The bytes that a rank sends in a gather or a scatter. An all-reduce is one of each."""
        return size * (self.ranks - 1) / self.ranks

    def gather(self, size: float, calls: int = 1) -> float:
        hops = math.ceil(math.log2(self.ranks))
        return self.sent(size) / self.bytes_per_second + calls * hops * self.latency

    def send(self, size: float) -> float:
        return size / self.bytes_per_second + self.latency


@dataclass(frozen=True)
class Cluster:
    """Rates are sustained ones, for one GPU. Speeds are in GB/s, those of links one way."""

    gpus: int
    memory_gib: float
    teraflops: float
    memory_speed: float
    peer_speed: float
    network_speed: float
    host_speed: float
    gpus_per_node: int = 8
    latency_us: float = 10.0
    overhead_us: float = 15.0
    cpu: bool = False  # Then communication and Python take the cores that compute.
    grouped_matmul: bool = True  # In bf16. Without it, experts are a loop in Python.

    @classmethod
    def of(cls, gpu: Gpu, gpus: int, dtype: str) -> "Cluster":
        peak = gpu.teraflops * (FP32_RATE if dtype == "float32" else 1)
        speeds = gpu.memory_speed, gpu.peer_speed, gpu.network_speed, gpu.host_speed
        memory, peer, network, host = (speed * TRANSFER_EFFICIENCY for speed in speeds)
        rates = peak * MATMUL_EFFICIENCY, memory, peer, network, host
        return cls(gpus, gpu.memory_gib, *rates, grouped_matmul=gpu.has_grouped_matmul)

    @property
    def usable_bytes(self) -> float:
        return self.memory_gib * 2**30 * USABLE_MEMORY

    def all_to_all(self, ranks: int, stride: int) -> Link:
        """Only what goes to other nodes needs the network card."""
        link, beside = self.link(ranks, stride, ring=False), max(1, self.gpus_per_node // stride)
        leaving = max(1, ranks - beside) / max(1, ranks - 1)
        speed = min(link.bytes_per_second / leaving, self.peer_speed * 1e9)
        return replace(link, bytes_per_second=speed)

    def link(self, ranks: int, stride: int, *, ring: bool = True) -> Link:
        """For groups of N `ranks`, `stride` apart.

        A ring that leaves a node may use the network card of each member that it has there.
        """
        speed, span = self.peer_speed, ranks * stride
        if self.gpus > self.gpus_per_node and self.gpus_per_node % span:
            cards = max(1, math.gcd(self.gpus_per_node, span) // stride) if ring else 1
            speed = min(speed, cards * self.network_speed)
        return Link(ranks, speed * 1e9, self.latency_us * 1e-6)
