"""A caller's nn.Module under ZeRO: its calls all-gather its units, and backward reduces them."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from megazero.config.deepspeed.parse import EngineConfig
from megazero.distributed.topology import Topology
from megazero.engine.flatten import flatten_model
from megazero.engine.watched import Calling, WatchedForward
from megazero.engine.wgrad import fuse_wgrad
from megazero.engine.wrap_policy import sharded_parameters
from megazero.errors import RunError, UsageError
from megazero.sharding.parameter import ShardedParam
from megazero.zero.dynamic.attributes import add_attributes, remove_attributes
from megazero.zero.dynamic.coordinator import ParamCoordinator
from megazero.zero.dynamic.guard import Sharded, manager_of
from megazero.zero.dynamic.voted_order import Fence, ModelPass, VotedOrder
from megazero.zero.param_group import FlatParamGroup

# Tensor-parallel copies may differ by this share of the gradient's norm, for rounding.
_COPY_TOLERANCE = 1e-2


def model_of(param: Tensor) -> "ShardedModel | None":
    manager = manager_of(param)
    return cast(ShardedModel, manager.owner) if isinstance(manager, ParamCoordinator) else None


def _open_main_grad(param: Tensor, has_read: bool) -> ShardedParam | None:
    """It looks the model up, as the module may have gone to another engine since."""
    model = model_of(param)
    return None if model is None else model.open_main_grad(param, has_read)


class ShardedModel:
    def __init__(
        self,
        module: nn.Module,
        config: EngineConfig,
        topology: Topology,
        trained: Container[Tensor],
        for_muon: Container[Tensor],
    ) -> None:
        """A model with no `trained` parameters gets no fp32 master weights."""
        self.module = module
        self._topology = topology
        self.names: Mapping[Any, str] = sharded_parameters(module)
        formers = {model for param in self.names if (model := model_of(param))}
        for former in formers:
            former.retire()
        self.state, owners = flatten_model(
            module, config, topology, with_masters=bool(trained), for_muon=for_muon
        )
        self._order = VotedOrder(self.state)
        self.coordinator = ParamCoordinator(self.state, self._order, self)
        self._mark_parameters(config.zero.stage)
        self.destroyed = self.retired = False
        self.trains = bool(trained)
        # Engines without an optimizer. They follow the model when another engine takes it.
        self.followers: WeakSet[Any] = WeakSet()
        for former in formers:
            if former.module is module:
                self.followers |= former.followers
        self.loss_scale = 1.0  # Of the gradients that are held.
        # For a unit: its names, with what they start from.
        self.optimizer_state: Callable[[FlatParamGroup], Mapping[str, float]] = lambda _: {}
        self._hooks: list[RemovableHandle] = []
        self._watched: list[WatchedForward] = []
        # Gradients that a forward has made, until a backward gives them the loss's weight.
        self._early: dict[ShardedParam, Tensor] = {}
        self._evaluating = False
        self.zeroed_in_vain = False  # Whether a zero_grad() has met gradients, which it left.
        self._sharded_params = [
            sharded for unit in self.state.units for sharded in unit.sharded_params
        ]
        # In this step: by this rank, and once finished by any.
        self._used: set[ShardedParam] = set()
        self.finished = False  # Whether the shards hold the step's gradient.
        self._pass = ModelPass.NONE
        self._trained = trained
        self._arrivals: Counter[FlatParamGroup] = Counter()
        # The most gradients that a backward has brought a unit with N trained parameters.
        self._most_arrivals: dict[tuple[FlatParamGroup, int], int] = {}
        self._expected: dict[FlatParamGroup, tuple[FlatParamGroup, int]] = {}
        for unit in self.state.units:
            for sharded in unit.sharded_params:
                self._watch_gradient(unit, sharded)
        # Below stage 2 a buffer holds earlier micro-batches, so the sums' order would change.
        if self.trains and config.zero.stage >= 2:
            for inner in module.modules():
                fuse_wgrad(inner, _open_main_grad)
        self._watch_calls(owners)
        # Around the module's own hooks too, which may read its parameters.
        self.forward = WatchedForward(module.__call__, self._forwarding, inner=False)

    def backward(
        self,
        loss: Tensor,
        weight: float,
        trained: Container[Tensor],
        *,
        last: bool,
        retain_graph: bool,
    ) -> None:
        """Add `weight` x the gradient to the `trained` parameters'. `last` is the step's last."""
        if self.finished:
            raise UsageError("the gradients have been read, so step() must come before backward()")
        self._pass, self._trained = ModelPass.LAST_BACKWARD if last else ModelPass.BACKWARD, trained
        self._order.begin(self._pass)
        try:
            while self._early:
                sharded, grad = self._early.popitem()
                if sharded.param in trained:
                    self.coordinator.places[sharded.param][0].gradients.open()
                    sharded.add_gradient(grad.mul_(weight))
                    self._used.add(sharded)
            if loss.requires_grad:  # This rank's path may have met no parameter.
                with self.coordinator.backward():
                    (loss.float() * weight).backward(retain_graph=retain_graph)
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
        # The last buffer is often the largest, and would stay beside the next activations. At
        # stage 3 the wait costs nothing: the next all-gather queues behind that reduction anyway.
        if self.state.placement.config.stage == 3:
            self.state.reductions.free_buffers()

    def open_main_grad(self, param: Tensor, has_read: bool) -> ShardedParam | None:
        """For a write that bypasses `param.grad`. None where a gradient is not simply added."""
        in_backward = self._pass is not ModelPass.NONE and torch._C._is_fwd_grad_enabled()
        if not in_backward or param not in self._trained:
            return None
        unit, index = self.coordinator.places[param]
        if has_read and len(unit.sharded_params) == 1:  # So a head is never beside its gradient.
            self.coordinator.has_read(unit)
        unit.gradients.open()
        self._used.add(unit.sharded_params[index])
        return unit.sharded_params[index]

    def finish_gradients(self, fence: Fence, *, check_copies: bool = False) -> set[ShardedParam]:
        """Leave the step's gradient in the shards. Returns the parameters that any rank used."""
        self._reduce_open(last=True)
        ours = [
            number for number, sharded in enumerate(self._sharded_params) if sharded in self._used
        ]
        flag = len(self._sharded_params)  # One more answer, after the parameters' numbers.
        theirs = self.coordinator.meet(fence, [*ours, flag] if self.zeroed_in_vain else ours)
        self._used = {self._sharded_params[number] for number in theirs if number != flag}
        self.zeroed_in_vain = flag in theirs
        if not self.finished:
            self.state.reductions.finish(self.state.units)
            if check_copies and self._topology.tensor.size > 1:
                self._check_copies()
            self.state.finish_gradients()
            self.finished = True
        return self._used

    def gradients_so_far(self) -> set[ShardedParam]:
        """`finish_gradients`, after which more micro-batches may follow."""
        finished = self.finished
        used = self.finish_gradients(Fence.SAFE_GET_OR_SET)
        # Tensor-parallel copies have been summed, and must not be summed again.
        self.finished = finished or (bool(used) and self._topology.tensor.size > 1)
        return used

    def clear_gradients(self) -> None:
        self.state.reductions.finish([])
        self.state.clear_gradients()
        self._used, self._early, self.finished = set(), {}, False

    def zero_grad(self) -> None:
        """Drop what is this rank's alone. The rest may be in other ranks' shards already."""
        self._early.clear()
        self.zeroed_in_vain |= bool(self._used)

    def keep_all_edits(self, params: Iterable[Tensor] | None = None) -> None:
        """Before the weights are read. A master that no step updates must not hide a write."""
        params = self.names if params is None else params
        self.coordinator.keep_direct_edits(
            {p for p in params if p not in self._trained or not p.requires_grad}
        )

    def agree(self, fence: Fence, call: str) -> None:
        """Meet the other ranks, and check that all make the same `call`."""
        self.coordinator.meet(fence)
        first, *calls = self._topology.zero.all_gather_object(call)
        if other := next((theirs for theirs in calls if theirs != first), None):
            raise UsageError(f"one rank calls {first}, and another {other}; all must do the same")

    def watch(self, owner: object, method: str, calling: Calling, *, inner: bool) -> None:
        """Run `owner`'s method inside `calling`, until another engine takes the model."""
        vars(owner)[method] = watched = WatchedForward(getattr(owner, method), calling, inner=inner)
        self._watched.append(watched)

    def destroy(self) -> None:
        """Free all but the weights, which another engine may then take. Not collective."""
        self.clear_gradients()
        self.state.synchronize()
        for unit in self.state.units:
            unit.state.clear()
            vars(unit).pop("gradients", None)
        self.destroyed = True
        if all(unit.parameters.persistent for unit in self.state.units):
            self._remove_hooks()  # Nothing is sharded, so plain PyTorch can train the model.

    def retire(self) -> None:
        """Another engine takes the parameters."""
        self.retired = True
        self._remove_hooks()
        for watched in self._watched:
            watched.stop_watching()

    def check_parameters(self) -> None:
        """One that was added since would go untrained in silence."""
        for name, param in self.module.named_parameters():
            if param not in self.names and param.requires_grad:
                raise UsageError(
                    f"the parameter {name} was made after megazero.initialize; "
                    "resize or extend the model before that call"
                )

    def full_gradients(self) -> dict[str, Tensor]:
        used = self.finish_gradients(Fence.FULL_GRADIENTS, check_copies=True)
        if not used:  # Asked too soon: backward may still come.
            self.clear_gradients()
        tensors = self.state.assemble(lambda u: u.gradients.shard if u.has_gradient else None)
        names = {sharded.spec.name for sharded in used}
        return {
            name: tensors[name].div_(self.loss_scale)
            for name in self.names.values()
            if name in names
        }

    def _mark_parameters(self, stage: int) -> None:
        for number, param in enumerate(self.module.parameters()):
            if stage == 3:
                add_attributes(param, number, persistent=not isinstance(param, Sharded))
            else:
                remove_attributes(param)

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @contextmanager
    def _forwarding(self) -> Iterator[None]:
        outer, self._evaluating = self._evaluating, not torch.is_grad_enabled()
        try:
            with self.coordinator.calling(()):
                yield
        finally:
            self._evaluating = outer

    def _keep_early(self, sharded: ShardedParam) -> None:
        """A fused loss may run the output layer's backward tile by tile, within its forward."""
        grad, sharded.param.grad = sharded.param.grad, None
        # In backward this is a recomputation, whose gradient has been counted.
        if grad is not None and self._pass is ModelPass.NONE and not self._evaluating:
            earlier = self._early.get(sharded)
            self._early[sharded] = (
                grad.to_dense().float() if earlier is None else earlier.add_(grad)
            )

    def _watch_gradient(self, unit: FlatParamGroup, sharded: ShardedParam) -> None:
        def arrived(param: Tensor) -> None:
            in_forward = self._pass is ModelPass.NONE and self.coordinator.serving
            # Forward-mode differentiation is off within an autograd function's forward.
            if in_forward or not torch._C._is_fwd_grad_enabled():
                self._keep_early(sharded)
                return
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
        sharded.param.requires_grad_(True)
        self._hooks.append(sharded.param.register_post_accumulate_grad_hook(arrived))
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
                self.watch(module, "forward", calling, inner=inner)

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
