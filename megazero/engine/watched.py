"""A module's forward, run inside a context."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

Calling = Callable[[], AbstractContextManager[None]]


class WatchedForward:
    """A wrapper and not hooks, which cannot tell an error from a return, and miss `.forward()`."""

    def __init__(self, forward: Callable[..., Any], calling: Calling, *, inner: bool) -> None:
        """An `inner` module has no unit of its own, so a compiled block may run it unwatched."""
        functools.update_wrapper(self, forward, updated=())  # transformers reads the signature.
        self._forward, self._calling, self._inner = forward, calling, inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._inner and torch.compiler.is_compiling():
            return self._forward(*args, **kwargs)
        call = _enter(self._calling)
        try:
            result = self._forward(*args, **kwargs)
        except BaseException as error:
            _leave(call, error)
            raise
        _leave(call, None)
        return result

    def stop_watching(self) -> None:
        """It stays in place, as others may have wrapped it in their turn."""
        self._calling = nullcontext

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the module has parameters of its own, and is not watched."""
        return operator.getitem, ([self._forward], 0)


@torch.compiler.disable
def _enter(calling: Calling) -> AbstractContextManager[None]:
    call = calling()
    call.__enter__()
    return call


@torch.compiler.disable
def _leave(call: AbstractContextManager[None], error: BaseException | None) -> None:
    call.__exit__(None if error is None else type(error), error, None)
