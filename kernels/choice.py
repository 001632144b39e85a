"""Choose an implementation of each operation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from megazero.config.errors import UsageError
from megazero.config.run import KernelBackend
from megazero.kernels.backends import torch_kernels
from megazero.kernels.interface import Kernels
from megazero.kernels.workload import Workload

if TYPE_CHECKING:
    from megazero.topology.group import Group


@dataclass(frozen=True)
class Choice:
    kernels: Kernels
    names: dict[str, str]  # The backend of each operation that the run uses.
    notices: tuple[str, ...]


def choose_kernels(
    backend: KernelBackend,
    workload: Workload,
    device: torch.device,
    *,
    deterministic: bool,
    group: "Group",
    previous: Mapping[str, str] | None = None,
) -> Choice:
    if backend not in ("auto", "torch"):
        raise UsageError(f"--kernel-backend {backend} is not available; use auto or torch")
    return Choice(torch_kernels(), dict.fromkeys(workload.operations, "torch"), ())
