"""The engine's optimizer update, and what it reports of it."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from megazero.config.run import TrainingConfig
from megazero.engine.muon import refuse_new_matrices
from megazero.engine.optimizers import groups_by_parameter, is_adamw
from megazero.engine.settings import EngineSettings
from megazero.engine.sharded_model import ShardedModel
from megazero.errors import RunError, UsageError
from megazero.log import logger
from megazero.optim.loss_scaler import LossScaler
from megazero.optim.optimizer import ShardedOptimizer
from megazero.optim.rules import AdamW
from megazero.optim.torch_rule import TorchRule
from megazero.zero.dynamic.voted_order import Fence

_COPY_CHECK_INTERVAL = 100  # Steps.


class EngineUpdate(EngineSettings):
    """A base of `Engine`, which sets these attributes."""

    module: nn.Module
    optimizer: Optimizer | None
    lr_scheduler: Any
    global_rank: int
    global_steps: int
    global_samples: int
    skipped_steps: int
    _shards: ShardedModel
    _sharded: ShardedOptimizer
    _adamw: AdamW
    _torch_rule: TorchRule | None
    _scaler: LossScaler
    _applied: bool
    _grad_norm: float | None
    _updated: set[Tensor]  # Those that had a gradient in the last update.
    _bad_steps: int
    _said: set[str]

    def get_global_grad_norm(self) -> float | None:
        """Of the last update, before clipping. None before the first."""
        return self._grad_norm

    def get_grad_norms(self) -> dict[str, float]:
        """The same for each parameter that had a gradient, by name. All ranks call it."""
        self._model.coordinator.meet(Fence.GRAD_NORMS)
        norms = self._sharded.grad_norms()
        names = (name for name, param in self.module.named_parameters() if param in self._updated)
        return {name: norms.get(name, 0.0) for name in names}

    def get_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self._needed_optimizer("get_lr").param_groups]

    @property
    def loss_scale(self) -> float:
        return self._scaler.scale

    @property
    def _model(self) -> ShardedModel:
        if self._shards.retired:
            raise UsageError("this engine was destroyed, and another has its model; use that one")
        return self._shards

    def _report_zeroing(self) -> None:
        if self._shards.zeroed_in_vain:
            self._log_once(
                "zero_grad() leaves the gradients that backward has added, and step() will apply "
                "them; to drop them, call engine.discard_gradients() on all ranks"
            )

    def _update(self, optimizer: Optimizer, lr_kwargs: Mapping[str, Any]) -> None:
        model = self._model
        model.coordinator.check_not_gathered("step")
        model.check_parameters()
        refuse_new_matrices(optimizer, model.state.units)
        due = self.global_steps % _COPY_CHECK_INTERVAL == 0
        used = model.finish_gradients(Fence.STEP, check_copies=due)
        self._report_zeroing()  # Another rank may have called it.
        if not used:
            self._log(f"step {self.global_steps + 1} changes nothing: no parameter has a gradient")
        model.keep_all_edits()
        groups = groups_by_parameter(optimizer)
        torch_rule = None if is_adamw(optimizer) else self._torch_rule
        self._sharded.rule = torch_rule or self._adamw
        result = self._sharded.step(
            lambda sharded: groups.get(sharded.param) if sharded in used else None,
            self._scaler.scale,
        )
        model.clear_gradients()
        for unit in model.state.units:  # The caller may read the parameters next.
            unit.parameters.wait()

        self._grad_norm, self._updated = result.grad_norm, {sharded.param for sharded in used}
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        self.topology.watchdog.step = self.global_steps + 1
        self._applied = not result.skipped
        if result.skipped:
            self._report_skip()
        else:
            if torch_rule:
                torch_rule.advance(self._updated)
            self._bad_steps = 0
            if self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs)
        self._scaler.update(result.skipped)
        self._show_loss_scale(overflow=result.skipped)
        if (interval := self._config.steps_per_print) and self.global_steps % interval == 0:
            self._log(
                f"step={self.global_steps}, skipped={self.skipped_steps}, lr={self.get_lr()}, "
                f"grad_norm={result.grad_norm:.6g}"
            )

    def _show_loss_scale(self, *, overflow: bool) -> None:
        """Where scripts read it under DeepSpeed."""
        if self.optimizer is not None:
            scale = self._scaler.scale
            vars(self.optimizer).update(overflow=overflow, cur_scale=scale, loss_scale=scale)

    def _report_skip(self) -> None:
        self.skipped_steps += 1
        skipped = f"step {self.global_steps} was skipped"
        if self._scaler.can_fall:
            self._log(f"{skipped}: the gradient overflowed at a loss scale of {self.loss_scale:g}")
            return
        self._log(f"{skipped}: its gradient is not finite")
        self._bad_steps += 1
        if self._bad_steps >= TrainingConfig.max_skipped_steps:
            bad = [name for name, norm in self.get_grad_norms().items() if not math.isfinite(norm)]
            # Backward spreads it from the last one towards the first.
            cause = f"the gradient of {bad[-1]} is not finite" if bad else "the norm overflowed"
            raise RunError(f"stopped after {self._bad_steps} skipped steps in a row: {cause}")

    def _needed_optimizer(self, call: str) -> Optimizer:
        if self.optimizer is None:
            raise UsageError(
                f"{call} needs an optimizer; pass one, or put one in the configuration"
            )
        return self.optimizer

    def _log(self, text: str) -> None:
        if self.global_rank == 0:
            logger.warning(text)

    def _log_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._log(text)
