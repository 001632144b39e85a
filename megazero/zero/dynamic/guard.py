"""A parameter whose values are on other ranks: it knows its shape, and never shows garbage."""

import copy
import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import ParamSpec
from megazero.zero.dynamic.attributes import ZeroParamStatus

_MANAGER, _NUMBER = "_megazero_manager", "_megazero_number"
_numbers = itertools.count()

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
    ones_like full_like rand_like randn_like _has_compatible_shallow_copy_type new_tensor
    new_empty_strided randint_like is_conj is_neg is_same_size has_names result_type
    """.split()  # noqa: SIM905
)
# Nor do these, but the placeholder's strides are not the parameter's.
_LAYOUT_METHODS = frozenset({"stride", "is_contiguous", "dim_order", "storage_offset"})
# These take only the shape or the type of their second argument.
_LIKE_METHODS = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_CONVERSIONS = frozenset({"to", "type", "cpu", "cuda", "float", "half", "bfloat16"})


class ParamManager(Protocol):
    """Whoever has a parameter's shards: zero.Init, and later the engine."""

    topology: Topology

    @property
    def serving(self) -> bool:
        """Whether `demand` would unshard now."""

    def demand(self, param: nn.Parameter, operands: Sequence[object]) -> None:
        """An operation on `operands` reads the parameter: unshard it, or raise."""

    def wrap(self, param: nn.Parameter) -> nn.Parameter:
        """What nn.Parameter(param) gives: a new parameter with its values, and of its class."""

    def convert(self, param: nn.Parameter, like: Tensor) -> None:
        """Give the parameter another type or device, as Module.to does, or raise."""

    def gathered(
        self, params: Sequence[nn.Parameter], modifier_rank: int | None
    ) -> AbstractContextManager[None]: ...


def manager_of(param: Tensor) -> ParamManager | None:
    return vars(param).get(_MANAGER)


def set_manager(param: Tensor, manager: ParamManager) -> None:
    vars(param).update({_MANAGER: manager, _NUMBER: next(_numbers)})


def number_of(param: Tensor) -> int:
    """It orders the parameters that have a manager alike on all ranks."""
    return vars(param)[_NUMBER]


def sharded_error(name: str, advice: str) -> UsageError:
    return UsageError(
        f"the parameter {name} is sharded, so its values are not on this rank. Use it inside "
        f"megazero.zero.GatheredParameters(...){advice}"
    )


def _is_being_wrapped() -> bool:
    callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return nn.Parameter.__new__.__code__ in callers


class _Guard:
    """A tensor whose data is a placeholder. Only an operation that needs the values reads it."""

    # Tracing it would gather, and so change the class of what is traced. The public decorator
    # would import the compiler, which takes a second, in every command.
    @classmethod
    @torch._disable_dynamo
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
        first = args[0] if args else None
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METHODS or attribute in _PROPERTIES:
                return func(*args, **kwargs)
            if not isinstance(first, Sharded | StandIn):
                if name in _LIKE_METHODS:
                    return func(*args, **kwargs)
            elif name in _LAYOUT_METHODS:
                return func(torch.empty(first.shape, device="meta"), *args[1:], **kwargs)
            elif name in _CONVERSIONS:
                probe = first.new_empty((0,) * max(1, first.ndim))
                converted = func(probe, *args[1:], **kwargs)
                if isinstance(converted, str):  # `type()` gives a name.
                    return converted
                same = (converted.dtype, converted.device) == (probe.dtype, probe.device)
                if same and not kwargs.get("copy"):
                    return first
                if not first.manager.serving:
                    return StandIn.of(first, converted, is_view=False)
            elif (name, attribute) == ("__set__", "data"):  # The last step of Module.to.
                if args[1] is first:
                    return None
                if isinstance(args[1], StandIn) and args[1].param is first:
                    return first.manager.convert(args[1].param, args[1])
            elif name == "detach" and _is_being_wrapped():
                # nn.Parameter(tensor) calls this, and needs the result to be of the same class.
                if isinstance(first, Sharded):
                    return first.manager.wrap(first)
            elif (name == "detach" or attribute == "data") and not first.manager.serving:
                return StandIn.of(first, first, is_view=True)
        operands = tree_leaves((args, kwargs))
        for operand in operands:
            if isinstance(operand, Sharded):
                operand._demand(operands)
        if any(isinstance(operand, StandIn) for operand in operands):
            args, kwargs = tree_map_only(StandIn, lambda x: x.read(operands), (args, kwargs))
        return func(*args, **kwargs)


class StandIn(_Guard, Tensor):
    """What `detach`, `.data` or a cast gives of a parameter that cannot be gathered just now.

    So `state_dict()` shows names, shapes and types, and saving it raises an error.
    """

    param: nn.Parameter
    is_view: bool  # A copy would have had the values of its time, which nobody kept.

    @classmethod
    def of(cls, source: "Sharded | StandIn", like: Tensor, *, is_view: bool) -> "StandIn":
        made = Tensor._make_subclass(cls, like.new_zeros(()).expand(source.shape))
        if isinstance(source, StandIn):
            made.param, made.is_view = source.param, is_view and source.is_view
        else:
            made.param, made.is_view = source, is_view
        return made

    @property
    def manager(self) -> ParamManager:
        return vars(self.param)[_MANAGER]

    def read(self, operands: Sequence[object]) -> Tensor:
        if isinstance(self.param, Sharded):
            self.param._demand([self.param, *operands])
        if not self.is_view:
            raise UsageError(
                f"a parameter of shape {tuple(self.shape)} was cast or moved while it was sharded, "
                "so the copy has no values; make it inside GatheredParameters"
            )
        return self.param.detach()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded tensor of shape {tuple(self.shape)} and type {self.dtype}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read([]).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read([]).clone().__reduce_ex__(protocol)


class Sharded(_Guard, nn.Parameter):
    """The class of a parameter for as long as its data is a placeholder."""

    unguarded: type[nn.Parameter]

    @property
    def manager(self) -> ParamManager:
        return vars(self)[_MANAGER]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded parameter of shape {tuple(self.shape)} and type {self.dtype}"

    def __format__(self, format_spec: str) -> str:
        return super().__format__(format_spec) if format_spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if not self.manager.serving:  # After zero.Init, the copy is sharded too.
            memo[id(self)] = twin = self.manager.wrap(self)
            twin.requires_grad_(self.requires_grad)
            return twin
        self._demand([self])
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._demand([self])
        return self.__reduce_ex__(protocol)

    def _demand(self, operands: Sequence[object]) -> None:
        self.manager.demand(self, operands)


@cache
def _guarded_class(kind: type[nn.Parameter]) -> type[Sharded]:
    return type(f"Sharded{kind.__name__}", (Sharded, kind), {"unguarded": kind})


def hide_values(param: nn.Parameter, nothing: Tensor) -> None:
    """Swap the values for the scalar placeholder `nothing`, and guard against their use."""
    show_values(param, nothing.expand(param.shape))
    param.__class__ = _guarded_class(type(param))
    vars(param)["ds_status"] = ZeroParamStatus.NOT_AVAILABLE


def show_values(param: nn.Parameter, values: Tensor) -> None:
    if isinstance(param, Sharded):
        param.__class__ = param.unguarded  # type: ignore[assignment]
        vars(param)["ds_status"] = ZeroParamStatus.AVAILABLE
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
