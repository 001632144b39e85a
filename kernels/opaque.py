"""Kernel launchers that torch.compile does not look into, and that eager mode calls directly."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
Result = TypeVar("Result")


def opaque(
    name: str, fake: Callable[..., Any]
) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """`fake` takes the same arguments, and only allocates the results.

    Dispatching a custom operator costs the host more than the launch does, so only compiled code
    pays for it. Gradients come from an autograd function around the launchers.
    """

    def decorate(launcher: Callable[P, Result]) -> Callable[P, Result]:
        operator = torch.library.custom_op(f"megazero::{name}", launcher, mutates_args=())
        operator.register_fake(fake)

        @functools.wraps(launcher)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            return (operator if torch.compiler.is_compiling() else launcher)(*args, **kwargs)

        return call

    return decorate
