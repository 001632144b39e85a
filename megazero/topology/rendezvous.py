"""Joining the job that torchrun, or the local launcher, describes in the environment."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from megazero.config.errors import UsageError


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


@contextmanager
def host_store(ranks: int) -> Iterator[dict[str, str]]:
    """Serve a local job's rendezvous on loopback. Gives the environment that its ranks need.

    The launcher hosts it, as torchrun does, so that it outlives any one rank.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    loopback = socket.if_nameindex()[0][1]
    yield {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", loopback),
    }
    del store


def init_distributed(
    dist_backend: str | None = None, *, timeout: timedelta = timedelta(minutes=10)
) -> None:
    """Join the other ranks, over NCCL where there is a GPU and gloo where there is none.

    Does nothing in a process that has joined already, or that no launcher started.
    """
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized() or "RANK" not in os.environ:
        return
    check_devices(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), dist_backend)
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun keeps its store over a restart, with the dead ranks' addresses in it.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group(
        dist_backend or ("nccl" if device.type == "cuda" else "gloo"),
        store=dist.PrefixStore(f"megazero/{attempt}", store),
        rank=rank,
        world_size=size,
        timeout=timeout,
    )


def leave() -> None:
    """End a job that went well. All ranks call it."""
    if dist.is_initialized():
        dist.destroy_process_group()
