"""A script's own state as JSON and tensors, so that loading it runs no code."""

import argparse
import io
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megazero.errors import UsageError

_SEQUENCES: Mapping[str, type] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "bytes": bytes,
}


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """What JSON lacks becomes {kind: contents}. Tensors go into `tensors`, under their paths."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor | np.ndarray):
        name = f"{path}#{len(tensors)}"
        tensors[name] = torch.as_tensor(value if isinstance(value, Tensor) else value.copy())
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if isinstance(value, torch.device | torch.dtype):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    if isinstance(value, io.BytesIO):
        return {"stream": encode(value.getvalue(), path, tensors)}
    if isinstance(value, argparse.Namespace):
        return {"namespace": encode(vars(value), path, tensors)}
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, path, tensors), encode(item, f"{path}[{key!r}]", tensors)]
            for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list):
        return [encode(item, f"{path}[{index}]", tensors) for index, item in enumerate(value)]
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {name: encode(list(value), path, tensors)}  # type: ignore[call-overload]
    raise UsageError(
        f"{path} is a {type(value).__name__}, which only a pickle could hold; save numbers, "
        "strings, tensors, arrays, and lists, tuples, sets and dicts of them"
    )


def decode(value: Any, read: Callable[[str], Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    makers: dict[str, Callable[[Any], Any]] = {
        **_SEQUENCES,
        "tensor": read,
        "array": lambda name: read(name).numpy(),
        "path": Path,
        "device": torch.device,
        "dtype": vars(torch).__getitem__,
        "stream": io.BytesIO,
        "namespace": lambda fields: argparse.Namespace(**fields),
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
    }
    return makers[kind](decode(contents, read))
