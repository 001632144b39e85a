"""zero.Init: shard a model's parameters while it is being built."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ContextDecorator, ExitStack, contextmanager
from itertools import zip_longest
from os import PathLike
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from megazero.config.deepspeed.keys import read_keys
from megazero.config.deepspeed.parse import zero_settings
from megazero.config.values import listing
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.sharding.parameter import placeholder
from megazero.zero.dynamic.attributes import add_attributes
from megazero.zero.dynamic.gathered import check_modifier, check_unmodified, from_root
from megazero.zero.dynamic.guard import (
    hide_values,
    manager_of,
    number_of,
    set_manager,
    sharded_error,
    show_values,
)

# The newest parameters stay unsharded, as a constructor is about to fill them.
_KEPT_UNSHARDED = 2


class Init(ContextDecorator):
    """A context in which each new parameter is sharded over the data-parallel ranks.

    All ranks build the same model inside it. A parameter is gathered again whenever it is used, so
    any initialisation works, and gives the weights that rank 0 would have had without sharding.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        *,
        topology: Topology | None = None,
        dtype: torch.dtype | None = None,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Mapping[str, Any] | str | PathLike[str] | None = None,
        enabled: bool = True,
        **others: object,
    ) -> None:
        """Shards are on the host if `remote_device` or the configuration's offload_param says so.

        They are copied once, by `initialize`, so `pin_memory` has nothing to speed up.
        """
        if refused := [name for name, value in others.items() if value is not None]:
            raise UsageError(
                f"zero.Init does not take {listing(refused, 'or')}; "
                "groups come from topology=megazero.Topology(...)"
            )
        if remote_device not in (None, "none", "cpu"):
            raise UsageError(f"remote_device must be 'cpu' or None, not {remote_device!r}")
        offloaded = zero_settings(read_keys(config_dict_or_path or {}), 3).get("offload_param")
        self._enabled = enabled
        self._hooks = ExitStack()
        if not enabled:
            return
        self._shards = Shards(
            topology or Topology(), dtype, remote_device == "cpu" or bool(offloaded)
        )
        if module is not None:
            with self:
                for name, child in module.named_modules():
                    for leaf, param in child.named_parameters(name, recurse=False):
                        self._shards.add(param, None, leaf)

    def __enter__(self) -> "Init":
        if self._enabled:
            self._hooks.enter_context(self._shards.building())
        return self

    def __exit__(self, *failure: Any) -> None:
        self._hooks.__exit__(*failure)


class Shards:
    """The parameters of one zero.Init, until an engine takes them."""

    def __init__(self, topology: Topology, dtype: torch.dtype | None, on_host: bool) -> None:
        self.topology = topology
        self._dtype = dtype
        self._home = torch.device("cpu") if on_host else topology.device
        self._building = False
        self._shards = WeakIdKeyDictionary()
        self._unsharded: list[nn.Parameter] = []  # The oldest first.
        # Each parameter's and module's first holder, and its name there.
        self._holders = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A pickled parameter has values of its own, and no manager."""
        return type(None), ()

    @property
    def serving(self) -> bool:
        return self._building

    @contextmanager
    def building(self) -> Iterator[None]:
        self._building = True
        try:
            with (
                register_module_parameter_registration_hook(self._on_parameter),
                register_module_module_registration_hook(self._on_module),
            ):
                yield
            self._compare(self._unsharded, None)
            while self._unsharded:
                self._shard(self._unsharded.pop(0))
        finally:
            self._building = False

    def add(self, param: nn.Parameter, holder: nn.Module | None, name: str) -> None:
        lazy = isinstance(param, nn.parameter.UninitializedParameter)
        if manager_of(param) or lazy or param.is_meta or not param.is_floating_point():
            return
        set_manager(param, self)
        self._holders[param] = None if holder is None else weakref.ref(holder), name
        param.data = param.data.to(self._dtype or param.dtype)
        add_attributes(param, number_of(param), persistent=False)
        self._make_room([])
        self._unsharded.append(param)

    def take(self, param: nn.Parameter) -> Tensor:
        """The full values, for good. Collective."""
        if param in self._shards:
            return self._gather(param)
        return from_root(self.topology.zero, param, self.topology.device).view(param.shape)

    def demand(self, param: nn.Parameter, operands: Sequence[object]) -> None:
        if not self._building:
            raise sharded_error(self._name(param), "")
        self._make_room(operands)
        show_values(param, self._gather(param).to(param.device))
        self._unsharded.append(param)

    def wrap(self, param: nn.Parameter) -> nn.Parameter:
        twin = nn.Parameter(placeholder(tuple(param.shape), param.dtype, param.device))
        twin.__class__ = cast(Any, param).unguarded
        set_manager(twin, self)
        self._holders[twin] = self._holders[param]
        self._keep(twin, self._shards[param].clone())
        return twin

    def convert(self, param: nn.Parameter, like: Tensor) -> None:
        if like.is_meta or not like.is_floating_point():
            raise sharded_error(self._name(param), "")
        show_values(param, placeholder(tuple(param.shape), like.dtype, like.device))
        self._keep(param, self._shards[param].to(like.dtype))

    @contextmanager
    def gathered(self, params: Sequence[nn.Parameter], modifier_rank: int | None) -> Iterator[None]:
        check_modifier(self.topology.zero, modifier_rank)
        wanted = set(params)
        for param in [param for param in self._unsharded if param in wanted]:
            self._shard(param)  # So far each rank has values of its own.
        self._unsharded = [param for param in self._unsharded if param not in wanted]
        ours = [param for param in params if param in self._shards]
        for param in ours:
            show_values(param, self._gather(param).to(param.device))
        yield
        self._compare(ours, None)
        if modifier_rank is None:
            check_unmodified(self.topology.zero, [self._name(param) for param in ours], ours)
        for param in ours:
            self._shard(param, modifier_rank or 0)

    def _on_parameter(self, module: nn.Module, name: str, param: nn.Parameter) -> None:
        self.add(param, module, name)

    def _on_module(self, parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None:
            self._holders.setdefault(module, (weakref.ref(parent), name))
            for path, param in module.named_parameters():  # A deep copy registers none.
                self.add(param, module, path)

    def _name(self, param: nn.Parameter) -> str:
        names, seen = [], set()
        member: object = param
        while member is not None and id(member) not in seen and member in self._holders:
            seen.add(id(member))
            holder, name = self._holders[member]
            names.append(name)
            member = holder and holder()
        return ".".join(reversed(names))

    def _make_room(self, operands: Sequence[object]) -> None:
        """Shard the oldest, but none with a view that may yet be written to."""
        in_use = set(map(id, operands))
        others = [param for param in self._unsharded if id(param) not in in_use]
        if len(others) < _KEPT_UNSHARDED:
            return
        # Threads that load weights let go of them at different times on different ranks.
        viewed = self._compare(others, [_has_views(param) for param in others])
        idle = [param for param, *views in zip(others, *viewed, strict=True) if not any(views)]
        for param in idle[: max(0, len(idle) + 1 - _KEPT_UNSHARDED)]:
            self._unsharded = [other for other in self._unsharded if other is not param]
            self._shard(param)

    def _shard(self, param: nn.Parameter, root: int = 0) -> None:
        group = self.topology.zero
        values = from_root(group, param, self.topology.device, root)
        shard = values.new_zeros(-(-len(values) // group.size), device=self._home)
        own = values[group.rank * len(shard) :][: len(shard)]
        shard[: len(own)].copy_(own)
        self._keep(param, shard)

    def _keep(self, param: nn.Parameter, shard: Tensor) -> None:
        self._shards[param] = shard
        add_attributes(param, number_of(param), persistent=False)  # Its shape may have changed.
        hide_values(param, placeholder((), param.dtype, param.device))

    def _gather(self, param: nn.Parameter) -> Tensor:
        full = self.topology.zero.all_gather(self._shards.pop(param).to(self.topology.device))
        # A copy, because the backend may still refer to what it filled, and look like a view.
        return full.view(-1)[: param.numel()].view(param.shape).clone()

    def _compare(self, params: Sequence[nn.Parameter], extra: Any) -> list[Any]:
        """Check that the ranks are at the same `params`. Returns every rank's `extra`."""
        ours = [f"{self._name(p)} of shape {tuple(p.shape)}, {p.dtype}" for p in params]
        if extra is None:  # Or a rank with fewer parameters could end where another goes on.
            ours.append("the end of the context")
        everyone = self.topology.zero.all_gather_object([ours, extra])
        for rank, (theirs, _) in enumerate(everyone):
            for first, other in zip_longest(everyone[0][0], theirs, fillvalue="another parameter"):
                if first != other:
                    raise UsageError(
                        f"the ranks build different models: data-parallel rank 0 is at {first}, "
                        f"and rank {rank} at {other}"
                    )
        return [extra for _, extra in everyone]


def _has_views(param: nn.Parameter) -> bool:
    storage = param.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # The parameter, and `storage`.
