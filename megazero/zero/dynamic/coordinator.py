"""When the units of a caller's model are unsharded. It only asks: votes order collectives."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from megazero.errors import UsageError
from megazero.zero.dynamic.gathered import check_modifier, check_unmodified, from_root
from megazero.zero.dynamic.guard import GuardedParam, set_manager, sharded_error
from megazero.zero.dynamic.voted_order import Fence, ModelPass, VotedOrder
from megazero.zero.param_group import FlatParamGroup
from megazero.zero.saved import save_by_reference
from megazero.zero.state import ShardedState

# Backward keeps the last N units that it has read: a block's frozen one beside its trained one.
_RECENT = 2

_Hold = tuple[FlatParamGroup, Sequence[GuardedParam]]


@dataclass(frozen=True)
class _Detaching:
    """Somebody else's pack hook. If it kept a parameter itself, it would keep a placeholder."""

    pack: Callable[[Tensor], Any]

    def __call__(self, tensor: Tensor) -> Any:
        return self.pack(tensor.detach() if isinstance(tensor, nn.Parameter) else tensor)


class ParamCoordinator:
    """A module's call holds its units, and any other that it turns out to read."""

    def __init__(self, state: ShardedState, order: VotedOrder, owner: object) -> None:
        """The `owner` is for calls that are given a parameter alone."""
        self.owner, self.topology = owner, state.placement.topology
        self._state = state
        self._order = order
        self.sharded_params = {
            unit: cast(list[GuardedParam], unit.sharded_params) for unit in state.units
        }
        self.places: dict[Any, tuple[FlatParamGroup, int]] = {
            sharded.param: (unit, index)
            for unit in state.units
            for index, sharded in enumerate(unit.sharded_params)
        }
        for param in self.places:
            set_manager(param, self)
        self._by_reference = save_by_reference(lambda: order.gathered, self._need_for_backward)
        self._transient = [unit for unit in state.units if not unit.parameters.persistent]
        self._holds: Counter[FlatParamGroup] = Counter()
        self._frames: list[list[_Hold]] = []  # One for each call that is under way.
        # One that is finished leaves a None, so that a tied head does not stay for all of backward.
        self._recent: list[FlatParamGroup | None] = []
        self._in_backward = False
        # Calls of `has_read` in this backward, and the most in any.
        self._reads: Counter[FlatParamGroup] = Counter()
        self._most_reads: Counter[FlatParamGroup] = Counter()
        self._gathered_contexts = 0
        self._versions = {param: param._version for param in self.places}

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A pickled parameter has values of its own, and no manager."""
        return type(None), ()

    @property
    def serving(self) -> bool:
        return bool(self._frames)

    @contextmanager
    def calling(self, units: Sequence[FlatParamGroup]) -> Iterator[None]:
        """Around a module's forward. The outermost call is a pass, and ends in a fence."""
        fenced = not self._frames and not all(self._holds[unit] for unit in self._transient)
        if fenced:
            self._order.begin(
                ModelPass.FORWARD if torch.is_grad_enabled() else ModelPass.EVALUATION
            )
        with self._frame() as frame:
            for unit in units:
                if not any(held is unit for outer in self._frames for held, _ in outer):
                    frame.append(self._hold(unit, self.sharded_params[unit]))
            yield
            self._refuse_edits(frame)
        # Not after an error, which should be raised at once. Later calls serve what is queued.
        if fenced:
            self._order.fence(Fence.FORWARD)

    @contextmanager
    def backward(self) -> Iterator[None]:
        self._in_backward = True
        try:
            with self._frame():
                yield
        finally:
            self._in_backward = False
            self._most_reads |= self._reads
            self._reads.clear()
            self._trim_recent(0)

    def has_read(self, unit: FlatParamGroup) -> None:
        """Backward has used the whole unit. If that was the last time before, it goes at once."""
        self._reads[unit] += 1
        if self._reads[unit] == max(1, self._most_reads[unit]):
            self._forget(unit)

    def finished_with(self, unit: FlatParamGroup) -> None:
        """Backward has made all of the unit's gradients."""
        # Recomputation may have kept a frozen parameter itself, and not its values.
        if all(sharded.param.requires_grad for sharded in unit.sharded_params):
            for hold in [hold for hold in self._frames[0] if hold[0] is unit]:
                self._frames[0].remove(hold)
                self._drop_hold(hold)
        self._forget(unit)

    def demand(self, param: nn.Parameter, operands: Sequence[object]) -> None:
        unit, index = self.places[param]
        if not self._frames:
            advice = ", or in the model's forward; engine.full_state_dict() gives all the weights"
            raise sharded_error(unit.sharded_params[index].spec.name, advice)
        self._frames[-1].append(self._hold(unit, self.sharded_params[unit]))

    def wrap(self, param: nn.Parameter) -> nn.Parameter:
        self.demand(param, [param])
        return nn.Parameter(param)

    def convert(self, param: nn.Parameter, like: Tensor) -> None:
        unit, index = self.places[param]
        raise UsageError(
            f"the parameter {unit.specs[index].name} is sharded by an engine, and cannot become "
            f"{like.dtype} on {like.device}; cast the model before megazero.initialize"
        )

    @contextmanager
    def gathered(self, params: Sequence[nn.Parameter], modifier_rank: int | None) -> Iterator[None]:
        check_modifier(self.topology.zero, modifier_rank)
        # A forward that only reads needs nothing of the other ranks but their shards.
        together = not self._frames or modifier_rank is not None
        if together:
            self._order.fence(Fence.GATHERED_PARAMETERS)
        sharded_params: dict[FlatParamGroup, list[GuardedParam]] = {}
        for unit, index in (self.places[param] for param in params):
            sharded_params.setdefault(unit, []).append(self.sharded_params[unit][index])
        holds = [self._hold(unit, own) for unit, own in sharded_params.items()]
        self._gathered_contexts += 1
        try:
            with self._saving_safely():
                yield
            if together:
                self._order.fence(Fence.GATHERED_PARAMETERS)
                self._keep_edits(params, modifier_rank)
        finally:
            self._gathered_contexts -= 1
            for hold in holds:
                self._drop_hold(hold)
                if together and not hold[0].parameters.persistent:  # Kept, or lost to an error.
                    self._versions |= {sharded.param: sharded.param._version for sharded in hold[1]}

    def check_not_gathered(self, call: str) -> None:
        if self._gathered_contexts:
            raise UsageError(f"{call} cannot run inside GatheredParameters; call it afterwards")

    def keep_direct_edits(self, compared: Container[Tensor] = ()) -> None:
        """Take up what was written to parameters that are persistent, as by load_state_dict.

        A write through `.data` leaves no trace, so it is found only in those that are `compared`.
        """
        for param, (unit, index) in self.places.items():
            if unit.parameters.persistent:
                values = self.sharded_params[unit][index].values
                assert values is not None
                edited = param._version != self._versions[param] or not param.is_set_to(values)
                if edited or (param in compared and "master" in unit.state):
                    self._check_shape(param)
                    self._write(param, param.detach().to(values.device).reshape(-1))

    def _refuse_edits(self, frame: Sequence[_Hold]) -> None:
        """What a forward writes to a transient unit goes when the unit does."""
        for unit, sharded_params in frame:
            if unit.parameters.persistent or self._gathered_contexts:
                continue
            for sharded in sharded_params:
                param = sharded.param
                if param._version == self._versions[param]:
                    continue
                self._versions[param] = param._version
                # cuDNN's flatten_parameters moves the values, and changes none.
                if sharded.values is not None and param.is_set_to(sharded.values):
                    raise UsageError(
                        f"forward changed the sharded parameter {sharded.spec.name} in place, "
                        "which would be lost. Change it inside megazero.zero.GatheredParameters("
                        "..., modifier_rank=0), or make it a buffer"
                    )

    def _keep_edits(self, params: Sequence[nn.Parameter], modifier_rank: int | None) -> None:
        topology = self.topology
        names = [self._check_shape(param) for param in params]
        if modifier_rank is None:
            check_unmodified(topology.zero, names, params)
        # Without a modifier they are equal already, and nothing need be sent.
        group = topology.zero.alone() if modifier_rank is None else topology.zero
        for param in params:
            self._write(param, from_root(group, param, topology.device, modifier_rank or 0))

    def _check_shape(self, param: nn.Parameter) -> str:
        unit, index = self.places[param]
        name, shape = unit.sharded_params[index].spec.name, unit.layout.shapes[index]
        if param.shape != shape:
            raise UsageError(
                f"{name} changed its shape from {shape} to {tuple(param.shape)}; "
                "resize the model before megazero.initialize"
            )
        return name

    @torch.no_grad()
    def _write(self, param: nn.Parameter, flat: Tensor) -> None:
        unit, index = self.places[param]
        full = self.sharded_params[unit][index].values
        assert full is not None
        self._state.placement.offload.synchronize()
        target, source = unit.own_range(index, unit.weights, flat)
        source = source.to(target.device)
        # An element that was left alone keeps the low bits of its master.
        target.copy_(torch.where(source == target.to(full.dtype), target, source))
        full.copy_(flat.view_as(full))
        unit.own_range(index, unit.parameters.shard, flat)[0].copy_(source)
        param.data = full
        self._versions[param] = param._version

    @contextmanager
    def _frame(self) -> Iterator[list[_Hold]]:
        self._frames.append([])
        try:
            with self._saving_safely():
                yield self._frames[-1]
        finally:
            for hold in self._frames.pop():
                self._drop_hold(hold)

    def _saving_safely(self) -> AbstractContextManager[object]:
        if not self._transient:
            return nullcontext()
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if hooks is None:
            return self._by_reference
        pack, unpack = hooks
        if pack is self._by_reference.pack_hook or isinstance(pack, _Detaching):
            return nullcontext()
        return saved_tensors_hooks(_Detaching(pack), unpack)

    def _hold(self, unit: FlatParamGroup, sharded_params: Sequence[GuardedParam]) -> _Hold:
        if not unit.parameters.persistent:
            self._order.gather(unit)
        self._holds[unit] += 1
        for sharded in sharded_params:
            sharded.unshard()
        return unit, sharded_params

    def _drop_hold(self, hold: _Hold) -> None:
        unit, sharded_params = hold
        for sharded in sharded_params:
            sharded.reshard()
        self._holds[unit] -= 1
        if self._in_backward:  # It was recomputed, and its backward comes next.
            self._remember(unit)
        else:
            self._release_if_idle(unit)

    def _need_for_backward(self, unit: FlatParamGroup) -> None:
        self._remember(unit)
        self._order.gather(unit)

    def _remember(self, unit: FlatParamGroup) -> None:
        if unit in self._recent:
            self._recent.remove(unit)
        self._recent.append(unit)
        self._trim_recent(_RECENT)

    def _forget(self, unit: FlatParamGroup) -> None:
        if unit in self._recent:
            self._recent[self._recent.index(unit)] = None
            self._release_if_idle(unit)

    def _trim_recent(self, keep: int) -> None:
        while len(self._recent) > keep:
            if (unit := self._recent.pop(0)) is not None:
                self._release_if_idle(unit)

    def _release_if_idle(self, unit: FlatParamGroup) -> None:
        if not self._holds[unit] and unit not in self._recent:
            self._order.release(unit)

    def meet(self, fence: Fence, used: Sequence[int] = ()) -> list[int]:
        """A fence outside any pass, with nothing left over from torch.autograd.grad."""
        self._trim_recent(0)
        return self._order.fence(fence, used)
