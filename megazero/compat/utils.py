"""DeepSpeed's small helpers, and its calls that megazero has no need of."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from megazero import log
from megazero.compat.accelerator import get_accelerator

# For scripts' own messages. transformers sets its level, which must not hide megazero's notices.
logger = log.logger.getChild("deepspeed")
logger.setLevel(logging.INFO)


def _rank() -> int:
    return int(os.environ.get("RANK", 0))


def notify(text: str) -> None:
    if _rank() == 0:
        log.logger.warning(text)


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """On the listed `ranks`, where -1 stands for all."""
    if ranks and (_rank() in ranks or -1 in ranks):
        logger.log(level, f"[Rank {_rank()}] {message}")


def see_memory_usage(message: str, force: bool = False) -> None:
    if force:
        device = get_accelerator()
        sizes = device.memory_allocated(), device.max_memory_allocated(), device.memory_reserved()
        now, peak, reserved = (f"{size / 2**30:.2f} GiB" for size in sizes)
        notify(f"{message}: {now} allocated, {peak} at the peak, {reserved} reserved")


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Parameters are views of a flat buffer, all of which torch.save would write."""
    clones: dict[object, Tensor] = {}

    def clone(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor.detach().to(device, copy=True)
        # Tied weights stay one tensor, by which transformers knows to save them once.
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        if key not in clones:
            clones[key] = tensor.detach().to(device, copy=True)
        return clones[key]

    return tree_map_only(Tensor, clone, item)


class RepeatingLoader:
    """Starts the loader again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self._batches = iter(self.loader)
        return next(self._batches)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Collection[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Only returns the modules: ranks may take different paths through any, marked or not."""
    names = {kind if isinstance(kind, str) else kind.__name__ for kind in leaf_module_classes}
    return [module for module in model.modules() if type(module).__name__ in names]


unset_z3_leaf_modules = set_z3_leaf_modules


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """A parameter is gathered wherever a forward reads it, declared or not."""


unregister_external_parameter = register_external_parameter


def zero_wrapper_for_fp_tensor_constructor(fn: Callable[..., Tensor], *_: Any, **__: Any) -> Any:
    """transformers patches this. zero.Init leaves torch's constructors alone, so it is unused."""
    return fn
