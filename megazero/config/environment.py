"""What a process inherits and a run depends on: CUDA's variables, caches and limits."""

import os
import resource
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TF32 = "TF32 would round the operands of fp32 matmuls to 10 bits; for speed, use --bf16"
ONE_QUEUE = "CUDA_DEVICE_MAX_CONNECTIONS"
# Containers and Megatron's scripts set these to 1.
_HARMFUL = {
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": _TF32,
    "NVIDIA_TF32_OVERRIDE": _TF32,
    ONE_QUEUE: "with one hardware queue for all streams, collectives and compute block each other",
}
_SHOWN = (
    "NCCL_",
    "TORCH_NCCL_",
    "GLOO_",
    "CUDA_DEVICE_",
    "CUDA_LAUNCH_",
    "CUBLAS_WORKSPACE_",
    "PYTORCH_ALLOC_",
    "PYTORCH_CUDA_",
    *_HARMFUL,
)
_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"
_TRITON_CHOICES = ("TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_CACHE_MANAGER")


def harmful_variables() -> dict[str, str]:
    """Those that are set to 1, each with what it would do."""
    return {name: harm for name, harm in _HARMFUL.items() if os.environ.get(name) == "1"}


def unset_harmful_variables() -> list[str]:
    """For a command, before CUDA starts and reads them. Returns notices."""
    return [
        f"{name}={os.environ.pop(name)} is ignored: {harm}"
        for name, harm in harmful_variables().items()
    ]


def variables_in_effect() -> str:
    """Those that steer CUDA, NCCL and gloo, and not the ones that only describe a container."""
    names = sorted(name for name in os.environ if name.startswith(_SHOWN))
    return " ".join(
        f"{name}={os.environ[name]}" for name in names if not name.endswith(("_VERSION", "_HOME"))
    )


@contextmanager
def gloo_connects_on_use() -> Iterator[None]:
    """A gloo group that is made in here connects a pair of ranks at their first message."""
    chosen = _LAZY_GLOO in os.environ
    os.environ.setdefault(_LAZY_GLOO, "1")
    try:
        yield
    finally:
        if not chosen:
            del os.environ[_LAZY_GLOO]


def node_folder() -> Path:
    """A folder that only this user on this node uses, from job to job.

    It has the host's name, as even TMPDIR may be shared between nodes.
    """
    private, host = Path(tempfile.gettempdir(), f"megazero-{os.getuid()}"), socket.gethostname()
    if not _make_private(private):
        private = user_cache() / "nodes"
    return private / host


def user_cache() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "megazero")


def _make_private(folder: Path) -> bool:
    """Compiled code is loaded from there, so nobody else may have made it or write to it."""
    try:
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        found, mount = folder.lstat(), os.statvfs(folder)
    except OSError:
        return False
    ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
    return ours and not found.st_mode & 0o077 and not mount.f_flag & getattr(os, "ST_NOEXEC", 0)


def use_node_caches() -> None:
    """Triton's cache is in the home folder, where nodes that compile at once race over NFS."""
    if not any(name in os.environ for name in _TRITON_CHOICES):
        os.environ["TRITON_CACHE_DIR"] = str(node_folder() / "triton")
    # PyTorch puts its own default in the variable as soon as Dynamo is imported.
    chosen = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
    if chosen == Path() or chosen.match(f"{tempfile.gettempdir()}/torchinductor_*"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(node_folder() / "inductor")


def raise_open_files_limit(ranks: int) -> str | None:
    """The store's host and every gloo group keep sockets to all ranks. Returns any shortfall."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed, ample, limit = 128 + 2 * ranks, 512 + 8 * ranks, soft
    if 0 <= soft < ample:  # No limit is -1.
        with suppress(OSError, ValueError):
            wanted = ample if hard < 0 else min(ample, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            limit = wanted
    lacking = f"{ranks} ranks need about {needed} open files where they meet, and"
    if 0 <= limit < needed:
        return f"{lacking} the limit is {limit}; have the hard limit (`ulimit -Hn`) raised"
    # torchrun serves the store, under the limit that it has passed on to this rank.
    if 0 <= soft < needed and "TORCHELASTIC_RUN_ID" in os.environ:
        return f"{lacking} torchrun may have {soft}; run `ulimit -Sn hard` ahead of it"
    return None
