"""The `after_step` method that any module may define."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from megazero.errors import UsageError
from megazero.pipeline.layers import Layer

_WITHOUT_VALUES = ("shape", "size", "dtype", "device", "ndim", "dim", "numel", "requires_grad")


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """What `after_step` is told. It is the same on all ranks."""

    iteration: int  # The one that has just ended, counted from 1 as in the log.
    updated: bool  # False if the update was skipped, as its gradient was not finite.


class AfterStep:
    def __init__(self, layers: Iterable[Layer]) -> None:
        self._hooks = [
            (path, hook)
            for layer in layers
            for path, module in layer.module.named_modules(prefix=layer.name)
            if (hook := getattr(module, "after_step", None))
        ]

    @property
    def paths(self) -> list[str]:
        """Of the modules that have one."""
        return [path for path, _ in self._hooks]

    @torch.no_grad()
    def __call__(self, step: StepContext) -> None:
        for path, hook in self._hooks:
            with _NoParameters(path):
                hook(step)


class _NoParameters(TorchFunctionMode):
    """Between steps, the layout decides whether a parameter has values. So none may be used."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # An attribute.
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        operands = () if name in _WITHOUT_VALUES else tree_leaves((args, kwargs))
        if any(isinstance(operand, nn.Parameter) for operand in operands):
            raise UsageError(
                f"{self._path}.after_step uses a parameter, which has values only during its "
                "layer's forward and backward; keep that state in a buffer, or clamp in forward"
            )
        return func(*args, **(kwargs or {}))
