"""The engine that `initialize` returns, with DeepSpeed's calls."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from megazero.config.deepspeed.parse import EngineConfig
from megazero.config.optimization import LossScaleConfig
from megazero.distributed.topology import Topology
from megazero.engine import saving
from megazero.engine.muon import muon_parameters, runs_as_muon
from megazero.engine.optimizers import disable_own_step, groups_by_parameter
from megazero.engine.sharded_model import ShardedModel
from megazero.engine.update import EngineUpdate
from megazero.engine.weights import gather_state_dict
from megazero.errors import UsageError
from megazero.kernels.selection.choice import choose_kernels
from megazero.kernels.selection.workload import Workload
from megazero.optim.loss_scaler import LossScaler
from megazero.optim.matrices import stacked_matrices
from megazero.optim.muon import Muon
from megazero.optim.optimizer import ShardedOptimizer
from megazero.optim.rules import AdamW
from megazero.optim.torch_rule import TorchRule
from megazero.sharding.spec import MUON_GROUP
from megazero.zero.dynamic.voted_order import Fence

# For calls of DeepSpeed's engine that this one lacks.
_INSTEAD = dict.fromkeys(
    ("train_batch", "eval_batch"), "call the engine, backward and step; pipelines are pretraining's"
)


class Engine(EngineUpdate, nn.Module):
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
        self._torch_rule, muon = None, runs_as_muon(optimizer)
        if optimizer is not None and not muon:
            self._torch_rule = TorchRule(optimizer, topology.device)
        self.module, self.topology = module, topology
        self.optimizer, self.lr_scheduler = optimizer, lr_scheduler
        self.training, self.device = module.training, topology.device
        self.global_rank, self.world_size = topology.world.rank, topology.world.size
        index = topology.device.index  # Scripts use local_rank as their GPU's number.
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0)) if index is None else index
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._config = config
        trained = {} if optimizer is None else groups_by_parameter(optimizer)
        self._shards = ShardedModel(module, config, topology, trained, muon_parameters(optimizer))
        choice = choose_kernels(
            "auto",
            Workload.optimizer_only(getattr(torch, config.precision.dtype)),
            topology.device,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            group=topology.world,
        )
        self._adamw = AdamW(choice.kernels)
        rules = {MUON_GROUP: Muon(topology, stacked_matrices)} if muon else {}
        self._sharded = ShardedOptimizer(
            self._model.state, self._adamw, choice.kernels, config.clip_norm, group_rules=rules
        )
        if optimizer is None:
            self._shards.followers.add(self)
        for follower in self._shards.followers:  # TRL evaluates a model before Trainer trains it.
            follower._shards, follower._sharded = self._shards, self._sharded
        self._autocast = _autocast_dtype(config, topology.device)
        for_autocast = LossScaleConfig(2.0**16) if self._autocast == torch.float16 else None
        self._scaler = LossScaler(config.precision.loss_scale or for_autocast)
        self._syncing = True  # False inside no_sync().
        self._applied = False
        self._said = set()
        self._accumulated = 0  # Micro-batches since the last update.
        self._boundary: bool | None = None
        self._grad_norm = None
        self._updated = set()
        self._bad_steps = 0
        topology.watchdog.step = 1
        if optimizer is not None:
            disable_own_step(optimizer)
            self._show_loss_scale(overflow=False)
            rule = self._torch_rule
            self._model.optimizer_state = (lambda _: rule.state) if rule else self._sharded.state_of
            for owner in (module, optimizer):
                self._model.watch(owner, "zero_grad", self._zeroing, inner=True)
        for notice in (*config.notices, *choice.notices):
            self._log(notice)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "module" in self._modules and hasattr(self.module, name):
                return getattr(self.module, name)
            if name == "config":
                return self._config.document
            advice = _INSTEAD.get(name, "docs/deepspeed.md lists the engine's calls")
            raise AttributeError(
                f"neither the engine nor its module has {name!r}; {advice}"
            ) from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._config.auto_cast:
            args, kwargs = tree_map_only(
                Tensor, lambda x: x.half() if x.is_floating_point() else x, (args, kwargs)
            )
        with torch.autocast(self.device.type, self._autocast) if self._autocast else nullcontext():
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
        self._refuse_if_destroyed("backward")
        micro_batches = self._config.accumulation_steps if scale_wrt_gas else 1
        self._model.loss_scale = self._scaler.scale
        self._model.backward(
            loss,
            self._scaler.scale / (micro_batches * self.topology.loss.size),
            groups_by_parameter(self._needed_optimizer("backward")),
            last=self.is_gradient_accumulation_boundary(),
            retain_graph=retain_graph,
        )
        return loss / micro_batches

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """End a micro-batch. After a step's last: clip, update, and advance the scheduler."""
        if not self._syncing:
            raise UsageError("step cannot run inside no_sync; call it after the last backward")
        self._applied = False
        if self.is_gradient_accumulation_boundary():
            self._refuse_if_destroyed("step")
            self._update(self._needed_optimizer("step"), lr_kwargs or {})
            self._accumulated = 0
        else:
            self._accumulated += 1
        self.micro_steps += 1

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates."""
        if not self._syncing:
            return False
        if self._boundary is not None:
            return self._boundary
        return self._accumulated + 1 >= self._config.accumulation_steps

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Decide it by hand from now on, on all ranks alike. None goes back to counting."""
        self._boundary = is_boundary

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside, no backward is the step's last. Below stage 2 that spares its reductions."""
        outer, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = outer

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of micro-batches in a step. All ranks call it, between steps."""
        self._model.agree(Fence.SET_TRAIN_BATCH_SIZE, f"set_train_batch_size({train_batch_size})")
        if self._accumulated:
            raise UsageError("a step is under way; call set_train_batch_size after its update")
        self._resize_batch(train_batch_size)

    def was_step_applied(self) -> bool:
        """Whether the last `step` changed the weights."""
        return self._applied

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops no gradient that a `backward` has added: see `discard_gradients`."""
        with self._zeroing():
            super().zero_grad(set_to_none)

    def discard_gradients(self) -> None:
        """Drop what has accumulated, and begin the step again. All ranks call it."""
        self._model.coordinator.meet(Fence.DISCARD_GRADIENTS)
        self._model.clear_gradients()
        self._accumulated = 0

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> None:
        """torch.compile the module's forward. Its collectives stay outside the graphs."""
        self.module.compile(**{"backend": backend, **(compile_kwargs or {}), **more})

    @property
    def is_compiled(self) -> bool:
        return self.module._compiled_call_impl is not None

    def destroy(self) -> None:
        """Free the gradients and the optimizer's state. Another engine may then take the model."""
        only_follows = self.optimizer is None and self._shards.trains
        if not (self._shards.destroyed or only_follows):
            self._shards.destroy()

    def empty_partition_cache(self) -> None:
        """DeepSpeed frees gathered parameters here. None outlives its pass."""

    @contextmanager
    def join(self) -> Iterator[None]:
        """Inside, ranks may run different numbers of forwards. They leave together."""
        yield
        self._model.coordinator.meet(Fence.JOIN)

    def full_state_dict(
        self,
        root: int | None = None,
        dtype: torch.dtype = torch.float32,
        trainable_only: bool = False,
    ) -> dict[str, Any]:
        """The module's state dict, unsharded and on the CPU, with parameters in `dtype`.

        All ranks call it. With a `root`, that global rank alone holds it, and the others get {}.
        """
        return gather_state_dict(
            self._model,
            root,
            dtype,
            lambda kept: (
                not trainable_only or (isinstance(kept, nn.Parameter) and kept.requires_grad)
            ),
        )

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """The state dict in the model's own precision, as one file. All ranks call it."""
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        self._checkpoints().save_weights(save_dir, save_filename, state or {})
        return True

    save_fp16_model = save_16bit_model

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Trainer and accelerate ask this before they gather. Without, they save a checkpoint."""
        if not self._config.gather_on_save:
            self._log_once(
                "stage3_gather_16bit_weights_on_model_save is not set, so the weights are only in "
                "the checkpoint; `megazero export --load DIR --to DIR` writes them out"
            )
        return self._config.gather_on_save

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Under DeepSpeed's name, which libraries call. It is None on all ranks but the first."""

        def wanted(kept: object) -> bool:
            frozen = isinstance(kept, nn.Parameter) and not kept.requires_grad
            return not (frozen and exclude_frozen_parameters)

        state = gather_state_dict(self._model, 0, None, wanted)
        return state if self.global_rank == 0 else None

    def full_gradients(self) -> dict[str, Tensor]:
        """The step's gradients before clipping, likewise, of the parameters that any rank used."""
        if not self.is_gradient_accumulation_boundary():
            raise UsageError(
                "call full_gradients() between a step's last backward() and its step()"
            )
        return self._model.full_gradients()

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Save to `save_dir`/`tag`, which any layout loads. All ranks call it."""
        self._refuse_if_destroyed("save_checkpoint")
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
        self._show_loss_scale(overflow=False)
        return loaded

    def _checkpoints(self) -> saving.Checkpoints:
        return saving.Checkpoints(self, self._model, self._scaler, self._torch_rule, self._log)

    def _zeroing(self) -> AbstractContextManager[None]:
        self._shards.zero_grad()
        self._report_zeroing()
        return nullcontext()

    def _refuse_if_destroyed(self, call: str) -> None:
        if self._model.destroyed:
            raise UsageError(
                f"{call} needs the optimizer's state, which destroy() has freed; give "
                "engine.module to initialize for a new engine"
            )


def _autocast_dtype(config: EngineConfig, device: torch.device) -> torch.dtype | None:
    if config.torch_autocast == "default":
        return torch.get_autocast_dtype(device.type)
    return (
        None if config.torch_autocast in (None, "float32") else vars(torch)[config.torch_autocast]
    )
