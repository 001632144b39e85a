"""The engine that `initialize` returns, with DeepSpeed's calls."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from megazero.config.deepspeed.parse import EngineConfig
from megazero.config.run import TrainingConfig
from megazero.distributed.topology import Topology
from megazero.engine import saving
from megazero.engine.optimizers import disable_own_step, groups_by_parameter, is_adamw
from megazero.engine.sharded_model import ShardedModel
from megazero.errors import RunError, UsageError
from megazero.kernels.selection.choice import choose_kernels
from megazero.kernels.selection.workload import Workload
from megazero.log import logger
from megazero.optim.loss_scaler import LossScaler
from megazero.optim.optimizer import ShardedOptimizer
from megazero.optim.rules import AdamW
from megazero.optim.torch_rule import TorchRule
from megazero.zero.dynamic.voted_order import Fence

_COPY_CHECK_INTERVAL = 100  # Steps.
# For calls of DeepSpeed's engine that this one lacks.
_INSTEAD = MappingProxyType(
    {
        "save_16bit_model": "save engine.full_state_dict(), which all ranks call",
        "no_sync": "set gradient_accumulation_steps, or call set_gradient_accumulation_boundary",
        "train_batch": "call the engine, backward and step; pipelines are pretrain_gpt.py's",
        "was_step_applied": "compare global_steps and skipped_steps before and after step()",
    }
)


class Engine(nn.Module):
    """Call it, `backward` and `step` on every micro-batch. Other attributes are `module`'s."""

    def __init__(
        self,
        module: nn.Module,
        config: EngineConfig,
        topology: Topology,
        optimizer: Optimizer | None,
        lr_scheduler: Any,
    ) -> None:
        super().__init__()
        # Before the model is touched, so that a refusal leaves it as it was.
        self._torch_rule = None if optimizer is None else TorchRule(optimizer)
        self.module, self.topology = module, topology
        self.optimizer, self.lr_scheduler = optimizer, lr_scheduler
        self.training, self.device = module.training, topology.device
        self.global_rank, self.world_size = topology.world.rank, topology.world.size
        index = topology.device.index  # Scripts use local_rank as their GPU's number.
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0)) if index is None else index
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._config = config
        self._model = ShardedModel(module, config, topology)
        choice = choose_kernels(
            "auto",
            Workload.optimizer_only(getattr(torch, config.precision.dtype)),
            topology.device,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            group=topology.world,
        )
        self._adamw = AdamW(choice.kernels)
        self._sharded = ShardedOptimizer(
            self._model.state, self._adamw, choice.kernels, config.clip_norm
        )
        self._scaler = LossScaler(config.precision.loss_scale)
        self._accumulated = 0  # Micro-batches since the last update.
        self._boundary: bool | None = None
        self._grad_norm: float | None = None
        self._updated: set[Tensor] = set()  # Those that had a gradient in the last update.
        self._bad_steps = 0
        topology.watchdog.step = 1
        if optimizer is not None:
            disable_own_step(optimizer)
        for notice in (*config.notices, *choice.notices):
            self._log(notice)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "module" in self._modules and hasattr(self.module, name):
                return getattr(self.module, name)
            advice = _INSTEAD.get(name, "docs/deepspeed.md lists the engine's calls")
            raise AttributeError(
                f"neither the engine nor its module has {name!r}; {advice}"
            ) from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._config.auto_cast:
            args, kwargs = tree_map_only(
                Tensor, lambda x: x.half() if x.is_floating_point() else x, (args, kwargs)
            )
        return self._model.forward(*args, **kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Add the gradient of `loss`, averaged over the ranks and the step's micro-batches.

        Returns the loss divided by the micro-batches, unless `scale_wrt_gas` is False.
        """
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UsageError(f"backward needs a loss with one element, and got {got}")
        micro_batches = self._config.accumulation_steps if scale_wrt_gas else 1
        self._model.backward(
            loss.float() * (self._scaler.scale / (micro_batches * self.topology.loss.size)),
            groups_by_parameter(self._needed_optimizer("backward")),
            last=self.is_gradient_accumulation_boundary(),
            retain_graph=retain_graph,
        )
        return loss / micro_batches

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """End a micro-batch. After a step's last: clip, update, and advance the scheduler."""
        if self.is_gradient_accumulation_boundary():
            self._update(self._needed_optimizer("step"), lr_kwargs or {})
            self._accumulated = 0
        else:
            self._accumulated += 1
        self.micro_steps += 1

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates."""
        if self._boundary is not None:
            return self._boundary
        return self._accumulated + 1 >= self._config.accumulation_steps

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Decide it by hand from now on, on all ranks alike. None goes back to counting."""
        self._boundary = is_boundary

    @contextmanager
    def join(self) -> Iterator[None]:
        """Inside, ranks may run different numbers of forwards. They leave together."""
        yield
        self._model.coordinator.meet(Fence.JOIN)

    def full_state_dict(self) -> dict[str, Tensor]:
        """The module's state dict, unsharded, on the CPU of every rank. Parameters are fp32."""
        return self._model.full_state_dict()

    def full_gradients(self) -> dict[str, Tensor]:
        """The step's gradients before clipping, likewise, of the parameters that any rank used."""
        if not self.is_gradient_accumulation_boundary():
            raise UsageError(
                "call full_gradients() between a step's last backward() and its step()"
            )
        return self._model.full_gradients(self._scaler.scale)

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

    def train_batch_size(self) -> int:
        config = self._config
        return config.micro_batch_size * config.accumulation_steps * self.topology.data.size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._config.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._config.accumulation_steps

    def zero_optimization_stage(self) -> int:
        return self._config.zero.stage

    def fp16_enabled(self) -> bool:
        return self._config.precision.dtype == "float16"

    def bfloat16_enabled(self) -> bool:
        return self._config.precision.dtype == "bfloat16"

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Save to `save_dir`/`tag`, which any layout loads. All ranks call it."""
        if self._accumulated:
            self._log(
                f"the checkpoint lacks the gradients of the {self._accumulated} micro-batches "
                "since the last update"
            )
        tag = f"global_step{self.global_steps}" if tag is None else tag
        self._checkpoints().save(
            save_dir, str(tag), client_state or {}, save_latest, exclude_frozen_parameters
        )
        return True

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the checkpoint's path and its client state, or two Nones if there is none yet."""
        wanted = saving.Wanted(
            strict=load_module_strict,
            counters=not load_module_only,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
        )
        loaded = self._checkpoints().load(load_dir, None if tag is None else str(tag), wanted)
        if loaded is None:
            return None, None
        self._accumulated = self._bad_steps = 0
        return loaded

    def _checkpoints(self) -> saving.Checkpoints:
        state = self._torch_rule.state if self._torch_rule else None
        return saving.Checkpoints(self, self._model, self._scaler, state, self._log)

    def _update(self, optimizer: Optimizer, lr_kwargs: Mapping[str, Any]) -> None:
        assert self._torch_rule is not None
        model = self._model
        model.coordinator.check_not_gathered("step")
        model.check_parameters()
        due = self.global_steps % _COPY_CHECK_INTERVAL == 0
        used = model.finish_gradients(Fence.STEP, check_copies=due)
        if not used:
            self._log(f"step {self.global_steps + 1} changes nothing: no parameter has a gradient")
        model.coordinator.keep_direct_edits()
        groups = groups_by_parameter(optimizer)
        self._sharded.rule = self._adamw if is_adamw(optimizer) else self._torch_rule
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
        if result.skipped:
            self._report_skip()
        else:
            self._bad_steps = 0
            if self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs)
        self._scaler.update(result.skipped)
        if (interval := self._config.steps_per_print) and self.global_steps % interval == 0:
            self._log(
                f"step={self.global_steps}, skipped={self.skipped_steps}, lr={self.get_lr()}, "
                f"grad_norm={result.grad_norm:.6g}"
            )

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
