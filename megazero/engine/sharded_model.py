"""A caller's nn.Module under ZeRO: its calls all-gather its units, and backward reduces them."""

import functools
import math
from collections import Counter
from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor, nn

from megazero.config.deepspeed.parse import EngineConfig
from megazero.distributed.topology import Topology
from megazero.engine.flatten import buffers_of, flatten_model
from megazero.engine.watched import WatchedForward
from megazero.engine.wrap_policy import sharded_parameters
from megazero.errors import RunError, UsageError
from megazero.sharding.parameter import ShardedParam
from megazero.zero.dynamic.coordinator import ParamCoordinator
from megazero.zero.dynamic.gathered import from_root
from megazero.zero.dynamic.voted_order import Fence, ModelPass, VotedOrder
from megazero.zero.param_group import FlatParamGroup

# Tensor-parallel copies may differ by this share of the gradient's norm, for rounding.
_COPY_TOLERANCE = 1e-2


class ShardedModel:
    def __init__(self, module: nn.Module, config: EngineConfig, topology: Topology) -> None:
        self.module = module
        self._topology = topology
        self._names: Mapping[Any, str] = sharded_parameters(module)
        self.state, owners = flatten_model(module, config, topology)
        self._order = VotedOrder(self.state)
        self.coordinator = ParamCoordinator(self.state, self._order)
        self._sharded_params = [
            sharded for unit in self.state.units for sharded in unit.sharded_params
        ]
        # In this step: by this rank, and once finished by any.
        self._used: set[ShardedParam] = set()
        self.finished = False  # Whether the shards hold the step's gradient.
        self._pass = ModelPass.NONE
        self._trained: Container[Tensor] = ()
        self._arrivals: Counter[FlatParamGroup] = Counter()
        # The most gradients that a backward has brought a unit with N trained parameters.
        self._most_arrivals: dict[tuple[FlatParamGroup, int], int] = {}
        self._expected: dict[FlatParamGroup, tuple[FlatParamGroup, int]] = {}
        for unit in self.state.units:
            for sharded in unit.sharded_params:
                self._watch_gradient(unit, sharded)
        self._watch_calls(owners)
        # Around the module's own hooks too, which may read its parameters.
        self.forward = WatchedForward(
            module.__call__, lambda: self.coordinator.calling(()), inner=False
        )

    def backward(
        self, loss: Tensor, trained: Container[Tensor], *, last: bool, retain_graph: bool
    ) -> None:
        """Add to the gradients of the `trained` parameters. `last` is the step's last call."""
        if self.finished:
            raise UsageError("the gradients have been read, so step() must come before backward()")
        self._pass, self._trained = ModelPass.LAST_BACKWARD if last else ModelPass.BACKWARD, trained
        self._order.begin(self._pass)
        try:
            if loss.requires_grad:  # This rank's path may have met no parameter.
                with self.coordinator.backward():
                    loss.backward(retain_graph=retain_graph)
        finally:
            self._pass = ModelPass.NONE
            for unit, key in self._expected.items():
                most = max(self._arrivals[unit], self._most_arrivals.get(key, 0))
                self._most_arrivals[key] = most
            self._arrivals.clear()
            self._expected.clear()
        self._reduce_open(last)
        if last or self.state.placement.config.stage >= 2:
            self._order.fence(Fence.BACKWARD)

    def finish_gradients(self, fence: Fence, *, check_copies: bool = False) -> set[ShardedParam]:
        """Leave the step's gradient in the shards. Returns the parameters that any rank used."""
        self._reduce_open(last=True)
        ours = [
            number for number, sharded in enumerate(self._sharded_params) if sharded in self._used
        ]
        self._used = {self._sharded_params[number] for number in self.coordinator.meet(fence, ours)}
        if not self.finished:
            self.state.reductions.finish(self.state.units)
            if check_copies and self._topology.tensor.size > 1:
                self._check_copies()
            self.state.finish_gradients()
            self.finished = True
        return self._used

    def clear_gradients(self) -> None:
        self.state.reductions.finish([])
        self.state.clear_gradients()
        self._used, self.finished = set(), False

    def check_parameters(self) -> None:
        """One that was added since would go untrained in silence."""
        for name, param in self.module.named_parameters():
            if param not in self._names and param.requires_grad:
                raise UsageError(
                    f"the parameter {name} was made after megazero.initialize; "
                    "resize or extend the model before that call"
                )

    def full_state_dict(self) -> dict[str, Tensor]:
        self.coordinator.meet(Fence.FULL_STATE_DICT)
        self.coordinator.keep_direct_edits()
        tensors = self.state.assemble(lambda unit: unit.weights)
        for name, buffer in buffers_of(self.module).items():
            first = from_root(self._topology.zero, buffer.to_dense().clone(), self._topology.device)
            tensors[name] = first.view(buffer.shape).cpu()
        return {
            name: tensors[self._names.get(kept, name)] if isinstance(kept, Tensor) else kept
            for name, kept in self.module.state_dict(keep_vars=True).items()
        }

    def full_gradients(self, loss_scale: float) -> dict[str, Tensor]:
        used = self.finish_gradients(Fence.FULL_GRADIENTS, check_copies=True)
        if not used:  # Asked too soon: backward may still come.
            self.clear_gradients()
        tensors = self.state.assemble(lambda u: u.gradients.shard if u.has_gradient else None)
        names = {sharded.spec.name for sharded in used}
        return {
            name: tensors[name].div_(loss_scale) for name in self._names.values() if name in names
        }

    def _watch_gradient(self, unit: FlatParamGroup, sharded: ShardedParam) -> None:
        def arrived(param: Tensor) -> None:
            if self._pass is ModelPass.NONE or param not in self._trained:
                param.grad = None
                if self._pass is ModelPass.NONE:
                    raise UsageError(
                        f"{sharded.spec.name} got a gradient outside its engine's backward. Call "
                        "engine.backward(loss) in place of loss.backward(); if the loss is "
                        "another engine's, freeze this model for that pass: requires_grad_(False)"
                    )
                return
            unit.gradients.open()
            sharded.collect()
            self._used.add(sharded)
            self._count_arrival(unit)

        # A frozen parameter takes no hook, but keeps one, and may be unfrozen later.
        trainable = sharded.param.requires_grad
        sharded.param.requires_grad_(True).register_post_accumulate_grad_hook(arrived)
        sharded.param.requires_grad_(trainable)

    def _count_arrival(self, unit: FlatParamGroup) -> None:
        """Reduce a unit that seems complete. A wrong guess costs time: what comes late is added."""
        if unit not in self._expected:
            params = (sharded.param for sharded in unit.sharded_params)
            self._expected[unit] = unit, sum(p in self._trained and p.requires_grad for p in params)
        key = self._expected[unit]
        self._arrivals[unit] += 1
        if self._arrivals[unit] == self._most_arrivals.get(key, key[1]):
            self.coordinator.finished_with(unit)
            self._reduce(unit, self._pass is ModelPass.LAST_BACKWARD)

    def _reduce_open(self, last: bool) -> None:
        for unit in reversed(self.state.units):
            if unit.has_open_gradient:
                self._reduce(unit, last)

    def _reduce(self, unit: FlatParamGroup, last: bool) -> None:
        if last or not unit.gradients.persistent:
            self._order.reduce(unit, last=last)

    def _watch_calls(self, owners: Mapping[FlatParamGroup, nn.Module | None]) -> None:
        transient = [unit for unit in owners if not unit.parameters.persistent]
        unit_of = {sharded.param: unit for unit in transient for sharded in unit.sharded_params}
        for module in self.module.modules():
            below = dict.fromkeys(unit_of[p] for p in module.parameters() if p in unit_of)
            direct = {unit_of.get(param) for param in module.parameters(recurse=False)}
            # A container such as ModuleList has no forward.
            if below and getattr(module.forward, "__func__", None) is not nn.Module.forward:
                units = [unit for unit in below if owners[unit] is module or unit in direct]
                inside = set(module.modules())
                inner = not any(owners[unit] in inside for unit in below)
                calling = functools.partial(self.coordinator.calling, units)
                module.forward = WatchedForward(module.forward, calling, inner=inner)

    def _check_copies(self) -> None:
        """Copies take the first one's gradient, which is right only if all saw the same."""
        norms = {
            unit.sharded_params[span.index].spec.name: float(
                unit.gradients.shard[span.start : span.stop].norm()
            )
            for unit in self.state.units
            if unit.has_gradient
            for span in self.state.replicated.shard_ranges[unit]
            if span.copies > 1 and not unit.sharded_params[span.index].spec.partial_gradient
        }
        first = self._topology.tensor.all_gather_object(norms)[0]
        allowed = _COPY_TOLERANCE * math.hypot(*first.values())
        ours = [name for name, norm in norms.items() if abs(norm - first.get(name, 0)) > allowed]
        for names in self._topology.world.all_gather_object(ours[:1]):
            if names:
                raise RunError(
                    f"the gradient of {names[0]} differs between tensor-parallel ranks, which hold "
                    "copies of it. Give them the same batch and seed, or set its sequence_parallel "
                    "if each sees a part of the gradient"
                )
