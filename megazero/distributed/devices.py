"""Which device a rank computes on."""

import os

import torch

from megazero.errors import UsageError


def local_device() -> torch.device:
    """This rank's GPU, or the CPU where there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def check_devices(local_ranks: int, backend: str | None) -> None:
    """Refuse what NCCL cannot do. Counting GPUs does not start CUDA, so a launcher may ask."""
    gpus = torch.cuda.device_count()
    if backend == "nccl" and not gpus:
        raise UsageError("the nccl backend needs a GPU and none is visible; use gloo")
    if backend != "gloo" and 0 < gpus < local_ranks:
        raise UsageError(
            f"{local_ranks} ranks on this machine need a GPU each, and it has {gpus}; "
            "use a smaller layout, or set CUDA_VISIBLE_DEVICES= to run on the CPU"
        )


def select_device() -> torch.device:
    """Make this rank's device the current one, before it joins the job."""
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
