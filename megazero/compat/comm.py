"""What deepspeed.comm adds to torch.distributed. Its ranks are global, as scripts expect."""

import os
from datetime import timedelta

import torch.distributed as dist

from megazero.config.command_line import launched_world_size
from megazero.distributed import rendezvous
from megazero.distributed.devices import use_device
from megazero.errors import UsageError


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Afterwards torch.distributed is set up, even in a process that no launcher started."""
    if not dist.is_initialized():
        if distributed_port is not None:
            os.environ.setdefault("MASTER_PORT", str(distributed_port))
        for name, value in (("RANK", rank), ("WORLD_SIZE", world_size)):
            if value >= 0:
                os.environ[name] = str(value)
        backend = dist_backend or ("nccl" if use_device().type == "cuda" else "gloo")
        if init_method not in (None, "env://"):
            dist.init_process_group(backend, init_method, timeout, world_size, rank)
        elif launched_world_size() is None:
            if "RANK" in os.environ or int(os.environ.get("WORLD_SIZE", 1)) > 1:
                raise UsageError("only one of RANK and WORLD_SIZE is set; set both, or neither")
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    rendezvous.init_distributed(dist_backend, timeout=timeout)


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD
