"""What the common training GPUs can do at best, from their makers' data sheets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """Speeds are in GB/s. Those of links are one way: half of what a data sheet prints."""

    name: str
    device_name: str  # As the driver reports it.
    teraflops: float  # 16-bit matmuls, without sparsity.
    memory_gib: int  # What a process can use, rounded down.
    memory_speed: int
    peer_speed: int  # To the other GPUs of its machine: NVLink or its like, or else PCIe.
    host_speed: int  # PCIe.
    network_speed: int  # Its share of the network in the maker's reference machine.

    @property
    def fp8_recipe(self) -> str | None:
        return {"h": "blockwise", "b": "mxfp8"}.get(self.name[0])  # Hopper and Blackwell.

    @property
    def has_grouped_matmul(self) -> bool:
        """As one kernel. The same cards have it."""
        return self.fp8_recipe is not None


GPUS = (
    Gpu("a100-40gb", "NVIDIA A100-SXM4-40GB", 312, 39, 1555, 300, 32, 25),
    Gpu("a100-80gb", "NVIDIA A100-SXM4-80GB", 312, 79, 2039, 300, 32, 25),
    Gpu("a100-40gb-pcie", "NVIDIA A100-PCIE-40GB", 312, 39, 1555, 32, 32, 25),
    Gpu("a100-80gb-pcie", "NVIDIA A100 80GB PCIe", 312, 79, 1935, 32, 32, 25),
    Gpu("h100-80gb", "NVIDIA H100 80GB HBM3", 989, 79, 3350, 450, 64, 50),
    Gpu("h100-80gb-pcie", "NVIDIA H100 PCIe", 756, 79, 2000, 64, 64, 50),
    Gpu("h100-nvl", "NVIDIA H100 NVL", 835, 93, 3900, 64, 64, 50),  # NVLink joins only pairs.
    Gpu("h800", "NVIDIA H800", 989, 79, 3350, 200, 64, 50),
    Gpu("h200", "NVIDIA H200", 989, 139, 4800, 450, 64, 50),
    Gpu("b200", "NVIDIA B200", 2250, 178, 8000, 900, 64, 50),
    Gpu("l40s", "NVIDIA L40S", 362, 44, 864, 32, 32, 25),
    Gpu("mi300x", "AMD Instinct MI300X", 1307, 191, 5300, 448, 64, 50),
)


def find_gpu(name: str) -> Gpu | None:
    """By either of its names, whole: a MIG slice or an "H200 NVL" is not the card that it names."""
    wanted = name.strip().lower()
    return next((gpu for gpu in GPUS if wanted in (gpu.name, gpu.device_name.lower())), None)
