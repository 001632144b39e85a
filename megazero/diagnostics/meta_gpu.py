"""Makes the meta device stand in for a GPU, and counts the bytes that its tensors would hold."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten


class TensorMemory(TorchDispatchMode):
    """The bytes of the live tensors on one kind of device, of those made while it is entered."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.current = self.peak = 0
        self._device_type = device_type
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = self._run(op, args, kwargs or {})
        for tensor in _tensors(result):
            if tensor.device.type == self._device_type:
                self._count(tensor.untyped_storage())
        return result

    def _run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _count(self, storage: torch.UntypedStorage, size: int | None = None) -> None:
        if (key := id(storage)) in self._live:
            return
        counted = storage.nbytes() if size is None else size

        def forget(_: object) -> None:
            del self._live[key]
            self.current -= counted

        self._live[key] = weakref.ref(storage, forget)
        self.current += counted
        self.peak = max(self.peak, self.current)


class MetaGpu(TensorMemory):
    """What the host reads from it is zero. Offloaded buffers are counted, but not allocated."""

    def __init__(self) -> None:
        super().__init__("meta")
        self.offloaded = 0
        self._results: dict[object, tuple[bool, list[tuple[Any, ...]]]] = {}

    def _run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if kwargs.get("device") == torch.device("cpu"):
            if op is _aten._to_copy.default and args[0].is_meta:
                return torch.zeros_like(args[0], device="cpu")
            if op is _aten.zeros.default:
                buffer = op(*args, **{**kwargs, "device": "meta"})
                self._count(buffer.untyped_storage(), 0)
                self.offloaded += buffer.nbytes
                return buffer
        inputs = _tensors(args[0]) if args else ()
        if op.is_view or torch.Tag.inplace_view in op.tags or not (inputs and inputs[0].is_meta):
            return op(*args, **kwargs)
        if op._schema.is_mutable:  # There are no values to change.
            return kwargs.get("out", args[0]) if op._schema.returns else None
        return self._like_last_time(op, args, kwargs)

    def _like_last_time(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """PyTorch works most shapes out in Python, and a step asks for the same ones many times."""
        key = op, _signature(args), _signature(tuple(kwargs.items()))
        if key in self._results:
            single, shapes = self._results[key]
            made = [torch.empty_strided(*shape, dtype=of, device="meta") for *shape, of in shapes]
            return made[0] if single else tuple(made)
        result = op(*args, **kwargs)
        made = _tensors(result)
        single = isinstance(result, Tensor)
        complete = single or (isinstance(result, tuple) and len(result) == len(made))
        if complete and all(x.is_meta and id(x.untyped_storage()) not in self._live for x in made):
            self._results[key] = single, [(x.shape, x.stride(), x.dtype) for x in made]
        return result


def _tensors(value: object) -> list[Tensor]:
    items = value if isinstance(value, tuple | list) else (value,)
    return [item for item in items if isinstance(item, Tensor)]


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_signature, value))
    return type(value), value  # 1 equals 1.0, but they promote differently.
