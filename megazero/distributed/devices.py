"""Which device a rank computes on, and the check that no two ranks share a GPU."""

import os
import socket

import torch
import torch.distributed as dist

from megazero.config.command_line import launched_world_size
from megazero.config.environment import raise_open_files_limit, use_node_caches
from megazero.errors import UsageError
from megazero.log import logger

_ON_THE_CPU = "set CUDA_VISIBLE_DEVICES= to run on the CPU"
# What PyTorch says on a machine without a GPU. Any other error is a fault.
_NO_GPU = (
    "no NVIDIA driver",
    "No CUDA GPUs",
    "No HIP GPUs",
    "no ROCm-capable",
    "stub library",
    "forked subprocess",
)


def local_device() -> torch.device:
    """The GPU that the script has chosen, else LOCAL_RANK's, or the CPU if there is none."""
    if not _start_cuda():
        return torch.device("cpu")
    bound = getattr(dist.group.WORLD, "bound_device_id", None)  # init_process_group's device_id.
    if bound is not None:
        return bound
    # GPU 0 is current until somebody chooses. A task that sees only its own GPU has that as 0.
    by_rank = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    return torch.device("cuda", torch.cuda.current_device() or by_rank)


def _start_cuda() -> bool:
    """False where there is no GPU. One that does not start must not leave a job on the CPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not torch.backends.cuda.is_built() or (hidden and not torch.cuda.device_count()):
        return False
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if any(words in str(error) for words in _NO_GPU) and not torch.cuda.device_count():
            return False
        raise UsageError(
            f"CUDA does not start on {socket.gethostname()}, under torch {torch.__version__}: "
            f"{str(error).strip()}\nFix the driver or install a torch that suits it, or "
            f"{_ON_THE_CPU}."
        ) from None
    return True


def use_device() -> torch.device:
    """Make this process's device the current one, with compile caches that suit it."""
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        use_node_caches()
    return device


def select_device() -> torch.device:
    """`use_device`, for a rank that is about to join the job that its launcher describes."""
    if not dist.is_initialized() and (ranks := launched_world_size()):
        shortfall = raise_open_files_limit(ranks)
        if shortfall and os.environ["RANK"] == "0":
            logger.warning(shortfall)
    return use_device()


def check_devices(local_ranks: int, backend: str | None) -> None:
    """Refuse what NCCL cannot do. Counting GPUs does not start CUDA, so a launcher may ask."""
    gpus = torch.cuda.device_count()
    if backend == "nccl" and not gpus:
        raise UsageError("the nccl backend needs a GPU and none is visible; use gloo")
    if backend != "gloo" and 0 < gpus < local_ranks:
        raise UsageError(
            f"{local_ranks} ranks on this machine need a GPU each, and it has {gpus}; "
            f"use a smaller layout, or {_ON_THE_CPU}"
        )


def uses_nccl(device: torch.device, group: dist.ProcessGroup | None = None) -> bool:
    """`get_backend` would say "undefined" where a script has left the choice to PyTorch."""
    return device.type == "cuda" and "nccl" in dist.get_backend_config(group)


def claim_device(store: dist.Store, rank: int, device: torch.device) -> None:
    """Refuse a GPU that another rank has; over gloo, which can share one, give a notice.

    Counting would not do: each task may see GPUs of its own, under the same numbers.
    """
    if device.type != "cuda":
        return
    card, host = torch.cuda.get_device_properties(device), socket.gethostname()
    start = store.add(f"gpus/starts/{rank}", 1)  # The store may hold an earlier group's claims.
    key = f"gpus/{start}/{host}/{card.pci_bus_id}/{card.uuid}"  # type: ignore[attr-defined]
    if (holder := int(store.compare_set(key, "", str(rank)))) == rank:
        return
    first, second = sorted((rank, holder))
    sharing = (
        f"ranks {first} and {second} share one GPU on {host} "
        f"({device} of the {torch.cuda.device_count()} that rank {rank} sees)"
    )
    if uses_nccl(device):
        raise UsageError(
            f"{sharing}, and NCCL needs a GPU each; start no more ranks on a machine than it has "
            f"GPUs and give each its own in LOCAL_RANK, or {_ON_THE_CPU}"
        )
    logger.warning(sharing)
