"""What the common training GPUs can do at best, from their makers' data sheets."""

from dataclasses import dataclass

# By compute capability: Hopper, and Blackwell's two kinds.
FP8_RECIPES: dict[int | None, str] = {9: "blockwise", 10: "mxfp8", 12: "mxfp8"}


@dataclass(frozen=True)
class Gpu:
    """Speeds are in GB/s. Those of links are one way: half of what a data sheet prints."""

    name: str
    device_name: str  # As the driver reports it.
    capability: int | None  # The major number of NVIDIA's compute capability.
    teraflops: float  # 16-bit matmuls, without sparsity.
    memory_gib: int  # What a process can use, rounded down.
    memory_speed: int
    peer_speed: int  # To the other GPUs of its machine: NVLink or its like, or else PCIe.
    host_speed: int  # PCIe.
    network_speed: int  # Its share of the network in the maker's reference machine.

    @property
    def fp8_recipe(self) -> str | None:
        return FP8_RECIPES.get(self.capability)

    @property
    def has_grouped_matmul(self) -> bool:
        """As one kernel."""
        return self.capability in (9, 10)


GPUS = (
    Gpu("a100-40gb", "NVIDIA A100-SXM4-40GB", 8, 312, 39, 1555, 300, 32, 25),
    Gpu("a100-80gb", "NVIDIA A100-SXM4-80GB", 8, 312, 79, 2039, 300, 32, 25),
    Gpu("a100-40gb-pcie", "NVIDIA A100-PCIE-40GB", 8, 312, 39, 1555, 32, 32, 25),
    Gpu("a100-80gb-pcie", "NVIDIA A100 80GB PCIe", 8, 312, 79, 1935, 32, 32, 25),
    Gpu("h100-80gb", "NVIDIA H100 80GB HBM3", 9, 989, 79, 3350, 450, 64, 50),
    Gpu("h100-80gb-pcie", "NVIDIA H100 PCIe", 9, 756, 79, 2000, 64, 64, 50),
    Gpu("h100-nvl", "NVIDIA H100 NVL", 9, 835, 93, 3900, 64, 64, 50),  # NVLink joins only pairs.
    Gpu("h800", "NVIDIA H800", 9, 989, 79, 3350, 200, 64, 50),
    Gpu("h200", "NVIDIA H200", 9, 989, 139, 4800, 450, 64, 50),
    Gpu("b200", "NVIDIA B200", 10, 2250, 178, 8000, 900, 64, 50),
    Gpu("l40s", "NVIDIA L40S", 8, 362, 44, 864, 32, 32, 25),
    Gpu("mi300x", "AMD Instinct MI300X", None, 1307, 191, 5300, 448, 64, 50),
)


def find_gpu(name: str) -> Gpu | None:
    """By either of its names, whole: a MIG slice or an "H200 NVL" is not the card that it names."""
    wanted = name.strip().lower()
    return next((gpu for gpu in GPUS if wanted in (gpu.name, gpu.device_name.lower())), None)
