"""A wrapped model's state dict: what it has besides parameters, and all of it unsharded."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from megazero.errors import UsageError
from megazero.zero.dynamic.gathered import from_root
from megazero.zero.dynamic.voted_order import Fence

if TYPE_CHECKING:
    from megazero.engine.sharded_model import ShardedModel


def entries_of(module: nn.Module) -> dict[str, Any]:
    """The state dict with the module's own tensors, even if an override or a hook gives copies."""
    own: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    own |= module.named_buffers(remove_duplicate=False)
    return {name: own.get(name, kept) for name, kept in module.state_dict(keep_vars=True).items()}


def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    """The state dict's buffers, and its integer parameters, which are not sharded."""
    whole = {*module.buffers(), *(p for p in module.parameters() if not p.is_floating_point())}
    entries = entries_of(module).items()
    return {name: kept for name, kept in entries if isinstance(kept, Tensor) and kept in whole}


def extra_state_of(module: nn.Module) -> dict[str, Any]:
    """What `get_extra_state`, an override or a hook adds to the state dict."""
    own = {*module.parameters(), *module.buffers()}
    entries = entries_of(module).items()
    return {name: kept for name, kept in entries if not (isinstance(kept, Tensor) and kept in own)}


def load_extra_state(module: nn.Module, entries: Mapping[str, Any]) -> None:
    if entries:
        state: Any = OrderedDict(entries)
        # Without their versions, modules would take the entries for an older format's.
        state._metadata = getattr(module.state_dict(keep_vars=True), "_metadata", None)
        module.load_state_dict(state, strict=False)


def gather_state_dict(
    model: "ShardedModel",
    root: int | None,
    dtype: torch.dtype | None,
    wanted: Callable[[object], bool],
) -> dict[str, Any]:
    """The `wanted` entries, on the CPU of `root` or of all ranks. Collective.

    Parameters are in `dtype`, or else in their own. Tied ones share a tensor.
    """
    topology = model.state.placement.topology
    if root is not None and root not in range(topology.world.size):
        raise UsageError(f"root {root!r} is not a rank; use 0 to {topology.world.size - 1}")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    model.coordinator.meet(Fence.FULL_STATE_DICT)
    model.keep_all_edits()
    entries = {k: v for k, v in entries_of(model.module).items() if wanted(v)}
    params = {k: v for k, v in entries.items() if isinstance(v, Tensor) and v in model.names}
    dtypes = {model.names[param]: dtype or param.dtype for param in params.values()}
    keep = root in (None, topology.world.rank)
    gathered = {
        name: full.to(dtypes[name]).cpu()
        for name, full in model.state.each_full(lambda unit: unit.weights, dtypes)
        if keep
    }
    buffers = buffers_of(model.module)

    def value_of(name: str, kept: Any) -> Any:
        if name in params:
            return gathered.get(model.names[kept])
        if name not in buffers:
            return kept.detach().cpu().clone() if isinstance(kept, Tensor) else copy.copy(kept)
        first = from_root(topology.zero, kept.to_dense().clone(), topology.device)
        return first.view(kept.shape).cpu()

    state = {name: value_of(name, kept) for name, kept in entries.items()}
    return state if keep else {}
