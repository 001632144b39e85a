"""A parameter whose values are on other ranks: it knows its shape, and never shows garbage."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from megazero.errors import UsageError
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import ParamSpec

_MANAGER = "_megazero_manager"

_PROPERTIES = frozenset(
    """shape dtype device layout ndim itemsize nbytes requires_grad grad grad_fn grad_dtype is_leaf
    retains_grad output_nr names _version _base _grad _backward_hooks _post_accumulate_grad_hooks
    is_cpu is_cuda is_meta is_mps is_xpu is_xla is_sparse is_quantized is_nested is_mkldnn
    """.split()  # noqa: SIM905
)
# These do not depend on the values of their first argument.
_METHODS = frozenset(
    """size dim ndimension numel nelement element_size __len__ __hash__ __dir__ get_device
    is_floating_point is_complex is_signed is_inference requires_grad_ retain_grad register_hook
    register_post_accumulate_grad_hook new_empty new_zeros new_ones new_full empty_like zeros_like
    ones_like full_like rand_like randn_like _has_compatible_shallow_copy_type
    """.split()  # noqa: SIM905
)
_CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "half", "bfloat16"})


class ParamManager(Protocol):
    """Whoever has a parameter's shards: zero.Init, and later the engine."""

    def demand(self, param: nn.Parameter, operands: Sequence[object]) -> None:
        """An operation on `operands` reads the parameter: unshard it, or raise."""

    def gathered(
        self, params: Sequence[nn.Parameter], modifier_rank: int | None
    ) -> AbstractContextManager[None]: ...


def manager_of(param: Tensor) -> ParamManager | None:
    return vars(param).get(_MANAGER)


def set_manager(param: Tensor, manager: ParamManager) -> None:
    vars(param)[_MANAGER] = manager


def sharded_error(name: str, advice: str) -> UsageError:
    return UsageError(
        f"the parameter {name} is sharded, so its values are not on this rank. Use it inside "
        f"megazero.zero.GatheredParameters(...){advice}"
    )


class Sharded(nn.Parameter):
    """The class of a parameter for as long as its data is a placeholder."""

    unguarded: type[nn.Parameter]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        accessor = name in ("__get__", "__set__", "__delete__")
        attribute = getattr(func.__self__, "__name__", "") if accessor else ""  # type: ignore[attr-defined]
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METHODS or attribute in _PROPERTIES:
                return func(*args, **kwargs)
            # Module.to, where it has nothing to do.
            if attribute == "data" and name == "__set__" and args[0] is args[1]:
                return None
            if name in _CONVERSIONS:
                probe = args[0].new_empty(0)
                if func(probe, *args[1:], **kwargs) is probe:
                    return args[0]
            if name in ("to", "type_as") and not isinstance(args[0], Sharded):
                return func(*args, **kwargs)
        operands = tree_leaves((args, kwargs))
        for operand in operands:
            if isinstance(operand, Sharded):
                operand._demand(operands)
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded parameter of shape {tuple(self.shape)} and type {self.dtype}"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        self._demand([self])
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._demand([self])
        return self.__reduce_ex__(protocol)

    def _demand(self, operands: Sequence[object]) -> None:
        manager = manager_of(self)
        assert manager is not None
        manager.demand(self, operands)


@cache
def _guarded_class(kind: type[nn.Parameter]) -> type[Sharded]:
    return type(f"Sharded{kind.__name__}", (Sharded, kind), {"unguarded": kind})


def hide_values(param: nn.Parameter, nothing: Tensor) -> None:
    """Swap the values for the scalar placeholder `nothing`, and guard against their use."""
    show_values(param, nothing.expand(param.shape))
    param.__class__ = _guarded_class(type(param))


def show_values(param: nn.Parameter, values: Tensor) -> None:
    if isinstance(param, Sharded):
        param.__class__ = param.unguarded  # type: ignore[assignment]
    param.data = values


class GuardedParam(ShardedParam):
    """Once its unit has been released, it has values only from `unshard` to `reshard`.

    So every use is seen, whatever happens to have been prefetched.
    """

    def __init__(self, spec: ParamSpec, param: nn.Parameter) -> None:
        super().__init__(spec, param)
        self.values: Tensor | None = None  # Its view of the unsharded unit.
        self._placeholder: Tensor | None = None
        self._unshard_count = 0

    def bind(self, values: Tensor) -> None:
        self.values = values
        if self._placeholder is None:
            show_values(self.param, values)

    def unbind(self, nothing: Tensor) -> None:
        if self._placeholder is None:
            hide_values(self.param, nothing)
        self.values, self._placeholder = None, nothing

    def unshard(self) -> None:
        self._unshard_count += 1
        if self._unshard_count == 1 and self._placeholder is not None:
            assert self.values is not None
            show_values(self.param, self.values)

    def reshard(self) -> None:
        self._unshard_count -= 1
        if self._unshard_count == 0 and self._placeholder is not None:
            hide_values(self.param, self._placeholder)
