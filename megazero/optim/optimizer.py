"""The one optimizer step: norm, clip, skip or update, for every stage, precision and offload."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megazero.distributed.work import Work
from megazero.kernels.interface import Kernels
from megazero.optim.muon import MOMENTUM, Muon
from megazero.optim.norm import GradientNorm, ShardNorm
from megazero.optim.rules import Hyperparameters, Update, UpdateRule
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import MUON_GROUP
from megazero.zero.param_group import FlatParamGroup
from megazero.zero.state import ShardedState

_WEIGHTS = "weights"  # Among a unit's buffers: its parameter shard.
_Needed = Callable[[FlatParamGroup, str], bool]  # Whether a pass uses that buffer of the unit.


@dataclass(frozen=True)
class StepResult:
    grad_norm: float  # Global, unscaled, before clipping.
    sums: list[float]  # The caller's values, summed over the world.

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class ShardedOptimizer:
    def __init__(
        self,
        state: ShardedState,
        rule: UpdateRule,
        kernels: Kernels,
        clip_norm: float,
        *,
        group_rules: Mapping[str, UpdateRule] | None = None,
        norm: GradientNorm | None = None,
    ) -> None:
        """`group_rules` replace `rule` for the optimizer groups that they name."""
        self.rule = rule
        self._group_rules = group_rules or {}
        self._state = state
        self._clip_norm = clip_norm
        self._norm = norm or ShardNorm(state, kernels)
        self._loss_scale = 1.0

    def rule_of(self, unit: FlatParamGroup) -> UpdateRule:
        return self._group_rules.get(unit.specs[0].optimizer_group, self.rule)

    def state_of(self, unit: FlatParamGroup) -> Mapping[str, float]:
        """The names of the unit's optimizer state, with what they start from."""
        return self.rule_of(unit).state

    def step(
        self,
        hyperparameters_of: Callable[[ShardedParam], Hyperparameters | None],
        loss_scale: float = 1.0,
        sums: Tensor | None = None,
    ) -> StepResult:
        """Update from the finished gradients, and clear them. A parameter with no settings is left.

        One all-reduce over the world gives every rank the same norm, so all skip or none does.
        `sums` is sent in it. The only read by the host comes after all work is queued.
        """
        units = [unit for unit in self._state.units if unit.has_gradient]
        totals = self._norm.own_squares(units)
        if sums is not None:
            totals = torch.cat([totals, sums.double()])
        self._state.placement.topology.world.all_reduce(totals)
        self._loss_scale = loss_scale
        norm = totals[0].sqrt_().div_(loss_scale)
        skip = (~norm.isfinite()).float()
        inverse_clip_coeff = (norm + 1e-6) / (self._clip_norm or math.inf)
        divisor = (inverse_clip_coeff.clamp(min=1) * loss_scale).float()

        settings = {unit: list(map(hyperparameters_of, unit.sharded_params)) for unit in units}
        muon = self._group_rules.get(MUON_GROUP)
        matrices = {unit: settings[unit] for unit in units if self.rule_of(unit) is muon}
        if isinstance(muon, Muon) and matrices:
            for unit, buffers in self._on_device(list(matrices), lambda _, name: name == MOMENTUM):
                muon.advance(unit, buffers[MOMENTUM], settings[unit], divisor, skip)
            muon.orthogonalize(matrices)

        def needed(unit: FlatParamGroup, name: str) -> bool:
            return name != MOMENTUM or unit not in matrices

        for unit, buffers in self._on_device(units, needed):
            self._update(unit, buffers, settings[unit], divisor, skip)
        self._state.clear_gradients()
        grad_norm, *summed = totals.tolist()
        return StepResult(grad_norm, summed)

    def grad_norms(self) -> dict[str, float]:
        """Each parameter's gradient norm in the last step, before clipping. Collective."""
        squares = self._norm.squares_by_name().items()
        return {name: math.sqrt(square) / self._loss_scale for name, square in squares}

    def add_state(self, unit: FlatParamGroup) -> None:
        unit.add_master()
        for name, fill in self.state_of(unit).items():
            unit.add_state(name, fill)

    def _on_device(
        self, units: Sequence[FlatParamGroup], needed: _Needed
    ) -> Iterator[tuple[FlatParamGroup, dict[str, Tensor]]]:
        """Each unit's buffers. Of offloaded ones, a unit's arrive and another's leave meanwhile."""
        arriving, leaving = deque(self._fetch(unit, needed) for unit in units[:1]), Work()
        for index, unit in enumerate(units):
            arriving.extend(self._fetch(each, needed) for each in units[index + 1 : index + 2])
            buffers, arrival = arriving.popleft()
            arrival.wait()
            yield unit, buffers
            left, leaving = leaving, self._store(unit, buffers, needed)
            left.wait()
        leaving.wait()

    def _offloaded(self, unit: FlatParamGroup, needed: _Needed) -> dict[str, Tensor]:
        on_host = dict(unit.state) if unit.placement.config.offload_optimizer else {}
        if unit.parameters.offloaded:
            on_host[_WEIGHTS] = unit.parameters.shard
        return {name: buffer for name, buffer in on_host.items() if needed(unit, name)}

    def _fetch(self, unit: FlatParamGroup, needed: _Needed) -> tuple[dict[str, Tensor], Work]:
        self.add_state(unit)
        unit.parameters.wait()  # An all-gather in flight still reads the shard.
        unit.parameters.release()
        offload = unit.placement.offload
        buffers, arrivals = {_WEIGHTS: unit.parameters.shard, **unit.state}, []
        for name, host in self._offloaded(unit, needed).items():
            buffers[name] = torch.empty_like(host, device=offload.device)
            arrivals.append(offload.fetch(buffers[name], host))
        return buffers, Work(*(arrival.wait for arrival in arrivals))

    def _store(self, unit: FlatParamGroup, buffers: dict[str, Tensor], needed: _Needed) -> Work:
        offload, offloaded = unit.placement.offload, self._offloaded(unit, needed)
        return Work(*(offload.store(host, buffers[name]).wait for name, host in offloaded.items()))

    def _update(
        self,
        unit: FlatParamGroup,
        buffers: dict[str, Tensor],
        settings: Sequence[Hyperparameters | None],
        divisor: Tensor,
        skip: Tensor,
    ) -> None:
        if None in settings:
            updated = [group is not None for group in settings]
            active = torch.tensor(updated, device="cpu", pin_memory=skip.is_cuda)
            unit.steps += active.to(skip.device, non_blocking=True) * (1 - skip)
        else:
            unit.steps += 1 - skip
        rule = self.rule_of(unit)
        rule.apply(
            Update(
                master=buffers.get("master", buffers[_WEIGHTS]),
                grad=unit.gradients.shard,
                state={name: buffers[name] for name in rule.state},
                half=buffers[_WEIGHTS] if "master" in buffers else None,
                ranges=unit.update_ranges,
                settings=settings,
                steps=unit.steps,
                grad_divisor=divisor,
                skip=skip,
                specs=unit.specs,
            )
        )
        unit.parameters.start_param_sync()  # Runs beside the next updates, and the next forward.
        if not unit.placement.config.overlap:
            unit.parameters.wait()
