"""Run a Triton kernel on CPU tensors, under Triton's interpreter.

TRITON_INTERPRET=1 works only if it is set before Triton is imported, which torch._dynamo does
early, and it then holds for the whole process. This switches the interpreter on for one launch.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


def _call(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _widened(x: Any) -> Any:
    if x.dtype.scalar != tl.bfloat16:
        return x
    return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


@contextmanager
def _true_rounding() -> Iterator[None]:
    """The interpreter multiplies bf16 matrices as integers, and truncates where a GPU rounds.

    It rounds to FP8 wrongly too. The kernels here do all other arithmetic in fp32.
    """
    builder = interpreter.interpreter_builder
    plain_dot, plain_cast = builder.create_dot, builder.cast_impl
    plain_to_fp8 = builder.create_fp_to_fp

    def dot(a: Any, b: Any, *rest: Any) -> Any:
        return plain_dot(_widened(a), _widened(b), *rest)

    def cast(x: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return plain_cast(_widened(x), dtype)
        rounded = torch.from_numpy(x.data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def to_fp8(x: Any, dtype: Any, rounding: Any) -> Any:
        if not dtype.scalar.is_fp8e4nv():
            return plain_to_fp8(x, dtype, rounding)
        rounded = torch.from_numpy(x.data.copy()).to(torch.float8_e4m3fn)
        return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), dtype.scalar)

    with (
        _replaced(builder, "create_dot", dot),
        _replaced(builder, "cast_impl", cast),
        _replaced(builder, "create_fp_to_fp", to_fp8),
    ):
        yield


def run(kernel: JITFunction, programs: int, *args: Any, **options: Any) -> None:
    with ExitStack() as stack:
        stack.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.interpret = True
        stack.enter_context(_replaced(JITFunction, "__call__", _call))
        # A launch prepares the kernel's own view of the language, but not that of tl.sum's module.
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        stack.enter_context(_true_rounding())
        # Otherwise each integer operation is repeated in 64 bits, for an assertion that is off.
        builder = interpreter.interpreter_builder
        unchecked = dataclasses.replace(builder.options, sanitize_overflow=False)
        stack.enter_context(_replaced(builder, "options", unchecked))
        stack.enter_context(np.errstate(all="ignore"))
        _interpreted(kernel.fn)[(programs,)](*args, **options)
