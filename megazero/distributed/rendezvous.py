"""Joining the job that torchrun, or the local launcher, describes in the environment."""

import faulthandler
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megazero.distributed.attempt import meet
from megazero.distributed.devices import check_devices, claim_device, select_device
from megazero.distributed.orphans import end_with_launcher
from megazero.distributed.watchdog.diagnosis import START_UP_SECONDS
from megazero.distributed.watchdog.watchdog import Watchdog, server_of

_DEFAULT_TIMEOUT = timedelta(minutes=10)
# The watchdog ends a stall. A backend would end a wait for a busy rank too, and name nobody.
BACKEND_TIMEOUT = timedelta(days=7)
# `leave` calls each once, with the timeout in seconds: the local launcher then takes over with it.
leave_hooks: list[Callable[[float], None]] = []


@contextmanager
def host_store(ranks: int) -> Iterator[dict[str, str]]:
    """Serve a local job's rendezvous on loopback. Yields the environment that its ranks need.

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
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", loopback),
    }
    del store


def init_distributed(dist_backend: str | None = None, *, timeout: timedelta | None = None) -> None:
    """Join the other ranks, over NCCL where there is a GPU and gloo where there is none.

    A process that has joined already only gets its watchdog, as does one that no launcher started.
    A stall ends the job after `timeout`: ten minutes, unless an earlier call set it.
    """
    end_with_launcher()
    device = select_device()
    # Otherwise NCCL takes each algorithm's buffers on first use, when PyTorch may hold all memory.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    in_job = dist.is_initialized() or "RANK" in os.environ
    watchdog = Watchdog.running()
    if watchdog and in_job and not watchdog.is_attached:  # Of a failed attempt, or a lone GPU.
        watchdog.leave()
        watchdog = None
    if dist.is_initialized():
        if watchdog is None and dist.get_backend() != "fake":
            store = dist.distributed_c10d._get_default_store()
            rank, size = dist.get_rank(), dist.get_world_size()
            limit = timeout or _timeout_of_callers_group()
            if size == 1 or isinstance(server_of(store), dist.TCPStore | dist.FileStore):
                store, watchdog = _meet(store, rank, size, device, limit)
            claim_device(store, rank, device)
    elif in_job:
        watchdog = _join(dist_backend, device, timeout or _DEFAULT_TIMEOUT)
    elif watchdog is None and device.type == "cuda":
        _, watchdog = _meet(dist.HashStore(), 0, 1, device, timeout or _DEFAULT_TIMEOUT)
    if watchdog:
        watchdog.attach(device, timeout.total_seconds() if timeout else None)


def _meet(
    store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta
) -> tuple[dist.Store, Watchdog]:
    """This attempt's part of `store`, and its watchdog. One rank on a CPU has nothing to watch."""
    store = meet(store, rank, size, timeout.total_seconds())
    if size == 1 and device.type != "cuda":
        return store, Watchdog()
    return store, Watchdog.start(store, rank, size, timeout.total_seconds())


def _join(backend: str | None, device: torch.device, timeout: timedelta) -> Watchdog:
    check_devices(1, backend)
    # For a script's own calls to torch.distributed, which the watchdog does not see.
    limit = max(timeout, timedelta(seconds=START_UP_SECONDS)) + timedelta(seconds=15)
    store, rank, size = _open_store(limit)
    store, watchdog = _meet(store, rank, size, device, timeout)
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    # c10d aborts a process whose CUDA calls have hung for eight minutes, as they can in a stall.
    os.environ.setdefault(
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", f"{BACKEND_TIMEOUT.total_seconds():.0f}"
    )
    # Else each rank asks the store every second whether to dump, and warns once rank 0 has left.
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    watchdog.connect(
        "joining the job",
        lambda: dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=limit
        ),
    )
    claim_device(store, rank, device)  # In time: NCCL connects in a group's first operation.
    store.set_timeout(BACKEND_TIMEOUT)  # NCCL waits there for a peer, in a group's first operation.
    return watchdog


def _open_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The job's store, this process's rank, and the number of ranks."""
    host, port, size = map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"))
    launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if os.environ["RANK"] == "0" and not launcher_serves and host and port and size:
        # c10d's own server would wait for all ranks, and not name one that never comes.
        store = dist.TCPStore(
            host, int(port), None, True, timeout, wait_for_workers=False, multi_tenant=True
        )
        return store, 0, int(size)
    return next(dist.rendezvous("env://", timeout=timeout))


def _timeout_of_callers_group() -> timedelta:
    """What the script gave to init_process_group. PyTorch has no public way to ask."""
    world: Any = dist.group.WORLD
    try:
        return world._get_backend(world._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return _DEFAULT_TIMEOUT


def leave() -> None:
    """End a job that went well. All ranks call it."""
    watchdog = Watchdog.running()
    while leave_hooks:
        leave_hooks.pop()((watchdog and watchdog.timeout) or _DEFAULT_TIMEOUT.total_seconds())
    if watchdog:
        watchdog.leave()
    if dist.is_initialized():
        # The watchdog has gone, and even NCCL's teardown must not hang in silence.
        faulthandler.dump_traceback_later(_DEFAULT_TIMEOUT.total_seconds(), file=2, exit=True)
        dist.destroy_process_group()
        faulthandler.cancel_dump_traceback_later()
